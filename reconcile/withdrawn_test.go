package reconcile_test

import (
	"fmt"
	"testing"
	"time"

	"regkeep/reconcile/report"
	"regkeep/reconcile/scope"
	"regkeep/tokens/secret"
)

// withdraw replaces token-0 with token-1, as rotate -revoke-now does.
func (r *rig) withdraw() {
	r.rotate("token-1")
	files, err := r.options.Mirror.Read()
	if err == nil {
		err = r.options.Log.Withdraw(files.Entries, secret.New("token-0").Fingerprint())
	}
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) registerOnPort(token, id string, port int, check string) {
	r.put(token, "/v1/agent/service/register", fmt.Sprintf(`{"ID":%q,"Name":"web","Port":%d%s}`, id, port, check))
}

const withCheck = `,"Check":{"TTL":"24h","Status":"passing"}`

func TestWhatAWithdrawnTokenWritesStaysOnIt(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.options.Rules.Adopt = scope.Globs{"*"}
		r.register("token-0", "changed", "repeated", "gone", "updated")
		r.start()
		r.withdraw()
		r.within(5*time.Second, "all has moved", r.allOn("token-1"))
		r.put("owner", "/v1/agent/service/deregister/gone", "")
		r.registerOnPort("token-1", "updated", 81, withCheck)
		time.Sleep(5 * time.Second)

		r.stop()
		r.register("token-0", "new", "repeated", "gone", "updated")
		r.registerOnPort("token-0", "changed", 666, withCheck)
		r.Revoke("token-0")
		r.start()
		time.Sleep(65 * time.Minute) // past the hour for which a withdrawal keeps old definitions

		for id, token := range map[string]string{
			"new": "token-0", "changed": "token-0", "gone": "token-0", "updated": "token-0", "repeated": "token-1",
		} {
			service, check := r.Entries()["service/"+id], r.Entries()["check/service:"+id]
			stranded := r.stateOf(id) == report.StateStranded
			if service.Token != token || check.Token != token || stranded != (token == "token-0") {
				t.Errorf("%s is %+v with %+v, and %s; want it on %s", id, service, check, r.stateOf(id), token)
			}
		}
		if !r.hasProblem("scope")() || !mayRevoke(r.last(), secret.New("token-0")) {
			t.Errorf("they must be named, and keep no lease alive: %+v", r.last())
		}
	})
}

func TestAServiceThatAWithdrawnTokenChangesUnderALivingCheckIsPutBack(t *testing.T) {
	t.Parallel()
	withRig(t, "1.16.4", func(r *rig) {
		r.register("token-0", "web")
		r.declare(map[string]string{"db.json": `{"service":{"id":"db","name":"web","port":80}}`})
		r.start()
		r.withdraw()
		r.within(5*time.Second, "all has moved", r.allOn("token-1"))

		r.registerOnPort("token-0", "web", 666, "")
		r.registerOnPort("token-0", "db", 666, "")

		r.within(3*time.Minute, "both are back", r.allOn("token-1"))
		if web, db := r.Entries()["service/web"], r.Entries()["service/db"]; web.AtAgent != "80" || db.AtAgent != "80" {
			t.Errorf("got %+v and %+v", web, db)
		}
		r.within(time.Second, "it is reported", r.hasProblem("scope"))
	})
}
