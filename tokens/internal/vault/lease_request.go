package vault

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"sync/atomic"

	"regkeep/tokens/secret"
)

type leaseBody struct {
	LeaseID string `json:"lease_id"`
}

func (leaseBody) secrets() []secret.Token { return nil }

// leaseAction is renewal or revocation. Vault takes the lease either in the request's
// path or as a lease_id parameter, and a policy may allow only one of these forms.
type leaseAction struct {
	verb  string
	stall *stall // nil if Vault needs no answer from Consul for it
	// inPath says which form to try first. It follows the form that Vault last allowed.
	inPath atomic.Bool
}

func (a *leaseAction) request(l login, id string, inPath bool) request {
	r := request{token: l.Token.Token, path: "sys/leases/" + a.verb, body: leaseBody{id}, stall: a.stall}
	if inPath {
		r.path, r.body = r.path+"/"+id, noParameters{}
	}
	return r
}

// leaseRequest tries the other form if Vault forbids the first.
func (s *Session) leaseRequest(ctx context.Context, l login, action *leaseAction, id string) (reply, error) {
	inPath := action.inPath.Load()
	answer, err := s.client.do(ctx, action.request(l, id, inPath))
	if answered(err, http.StatusForbidden) && !invalidToken(err) {
		answer, err = s.client.do(ctx, action.request(l, id, !inPath))
		if err == nil || answered(err, http.StatusBadRequest) {
			action.inPath.Store(!inPath)
		}
	}
	role, endpoint := path.Dir(id), "sys/leases/"+action.verb
	return answer, explainEngine(err, id, action.verb+" a lease of "+role,
		fmt.Sprintf("check that the Vault policy grants update on %q or on %q", endpoint, endpoint+"/"+role+"/*"))
}
