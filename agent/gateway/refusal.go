package gateway

import (
	"errors"
	"net/http"
	"time"
)

// refusal is an answer that the gateway gives itself. Its text never quotes the request.
type refusal struct {
	status  int
	outcome outcome
	text    string
}

func (r refusal) Error() string { return r.text }

func refuse(status int, text string) error { return refusal{status, refused, text} }

// limitReached refuses a caller for whom one of the gateway's limits has no room.
func limitReached(what string) error {
	return refusal{http.StatusTooManyRequests, busy, "the limit of " + what + " is reached; try again"}
}

var (
	errKeyElsewhere = refuse(http.StatusBadRequest,
		"the key is also in the path, a header or the body, where Consul would see it; send it only as the token")
	errPrivateAgent = refuse(http.StatusForbidden,
		"Consul is behind a unix socket, which a port must not open to everyone; only requests that are lent the token pass")
	errNoToken    = refusal{http.StatusServiceUnavailable, unavailable, "there is no valid Consul token; see regkeep status"}
	errCallerGone = refusal{http.StatusServiceUnavailable, abandoned, "the caller has gone"}
)

// asRefusal takes any other error for the agent's.
func asRefusal(err error) refusal {
	if answer, ours := errors.AsType[refusal](err); ours {
		return answer
	}
	return refusal{http.StatusBadGateway, failed, "the Consul agent gave no answer; see regkeep status"}
}

func (g *Gateway) fail(w http.ResponseWriter, r *http.Request, err error) {
	answer := asRefusal(err)
	if r.Context().Err() != nil {
		answer = errCallerGone
	}
	// Not the path, which may hold somebody's token.
	g.logger.Debug("the gateway answered a request itself", "status", answer.status, "reason", err)
	g.mark(w.Header(), answer.outcome)
	if errors.Is(err, errWithdrawn) {
		w.Header().Set("Connection", "close") // it may count as a key holder's
	}
	http.Error(w, "regkeep gateway: "+answer.text, answer.status)
}

// failUnread refuses a request whose body may not have been read. Before it would
// answer on a connection that stays open, the server would wait for the rest.
func (g *Gateway) failUnread(w http.ResponseWriter, r *http.Request, err error) {
	if r.ContentLength != 0 {
		w.Header().Set("Connection", "close")
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(linger))
	}
	g.fail(w, r, err)
}
