//go:build soak

package chaos

import (
	"fmt"
	"net/http"
	"slices"
	"time"

	"regkeep/integration/cluster"
)

const (
	workloadBlock   = "workloads"
	workloadService = "work"
	workloadTTL     = time.Minute // the least that Consul allows
	extensions      = "workloads that were extended"
)

// workload is a service of a running allocation on the first node, under a token that expires. The run registers it as
// Nomad would, since the pinned Nomad has no workload identity.
type workload struct {
	id       string
	token    cluster.Token
	expires  time.Time
	revoked  bool // before it could expire
	extended bool
	over     time.Time // when the run began to deregister it
}

func (l *workload) isOver() bool { return !l.over.IsZero() }

func (w *world) workloadOf(key string) *workload {
	i := slices.IndexFunc(w.workloads, func(l *workload) bool { return key == "service/"+l.id || key == "check/"+l.id+"-check" })
	if i < 0 {
		return nil
	}
	return w.workloads[i]
}

// startWorkload registers one more. Every third has its token revoked once regkeep has seen it alive.
func (w *world) startWorkload() {
	n := w.nodes[0]
	l := &workload{
		id:      fmt.Sprint(taskPrefix, w.jobs.idle, "-app-", workloadService, "-", w.rounds),
		expires: time.Now().Add(workloadTTL), revoked: w.rounds%3 == 0, token: w.MintForService(workloadService, workloadTTL),
	}
	w.workloads = append(w.workloads, l)
	cluster.Eventually(w.t, "a workload is registered", func() error {
		// A server that lags would have the agent remember the token as unknown.
		for _, server := range w.Servers {
			if err := server.As(l.token.Secret).Do(http.MethodGet, "/v1/acl/token/self?stale", nil, nil); err != nil {
				return err
			}
		}
		return n.As(l.token.Secret).Do(http.MethodPut, "/v1/agent/service/register", object{
			"ID": l.id, "Name": workloadService, "Tags": []string{"chaos"}, "Meta": object{"revision": "1"},
			"Check": object{"CheckID": l.id + "-check", "TTL": "24h", "Status": passing},
		}, nil)
	})
	if l.revoked {
		n.daemon.WaitPass()
		w.revoke(l.token)
	}
}

// tendWorkloads has each workload whose token has expired go on through the gateway. In one round it
// fails its check, which the catalog must then show, and in the next it is deregistered.
func (w *world) tendWorkloads() {
	n := w.nodes[0]
	for _, l := range w.workloads {
		if l.isOver() || time.Since(l.expires) < 3*time.Second {
			continue
		}
		gateway := n.As(l.token.Secret)
		gateway.URL = "http://" + n.gateway
		err := w.whenServed(func() error {
			return gateway.Do(http.MethodPut, "/v1/agent/check/fail/"+l.id+"-check?"+ownerMark, nil, nil)
		})
		switch {
		case l.revoked && err == nil:
			w.lasting = append(w.lasting, finding{lent, n.Node, "service/" + l.id, "the gateway passed its heartbeat"})
		case l.revoked:
			w.tally["revoked workloads that were refused"]++
		case l.extended && err != nil:
			w.lasting = append(w.lasting, finding{unextended, n.Node, "service/" + l.id, err.Error()})
		case err != nil:
			// A fault hid the token's last moments, in which regkeep must see it alive. Consul answers alike for a revoked one.
			n.daemon.WaitStatus("status shows a workload as stranded", func(s cluster.Status) bool { return s.Entry(l.id).State == "stranded" })
			w.tally["workloads that expired unseen, and were shown as stranded"]++
		case !l.extended:
			l.extended = true
			w.tally[extensions]++
			continue
		}
		w.endWorkload(l)
	}
}

// whenServed repeats a request until it is done or refused for its token.
func (w *world) whenServed(request func() error) (err error) {
	cluster.Eventually(w.t, "the gateway gives an answer", func() error {
		err = request()
		if isDead(err) {
			return nil
		}
		return err
	})
	return err
}

func (w *world) endWorkload(l *workload) {
	l.over = time.Now()
	w.must(w.nodes[0].Do(http.MethodPut, "/v1/agent/service/deregister/"+l.id, nil, nil))
}
