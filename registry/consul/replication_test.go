package consul

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"regkeep/tokens/secret"
)

func TestATokenThatASecondaryLacksIsDeadUnlessReplicationHasStopped(t *testing.T) {
	const earlier, later = `"2020-01-01T00:00:00Z"`, `"2020-01-01T00:01:00Z"`
	const well, stopped = `"LastError":` + earlier + `,"LastSuccess":` + later, `"LastError":` + later + `,"LastSuccess":` + earlier
	for _, c := range []struct {
		name, times, trouble          string
		primaryUp, primaryKnows, dead bool
	}{
		{"replicating", well, "", true, true, true},
		{"stopped", stopped, "acl.tokens.replication", true, true, false},
		{"never begun", `"ReplicatedIndex":0`, "acl.tokens.replication", true, true, false},
		{"stopped, and deleted at the primary too", stopped, "acl.tokens.replication", true, false, true},
		{"cut off", stopped, "cannot be reached", false, true, true},
	} {
		client, _ := faulty(t, true, func(w http.ResponseWriter, r *http.Request) {
			switch atPrimary := r.FormValue("dc") == "dc1"; {
			case atPrimary && !c.primaryUp:
				http.Error(w, "No path to datacenter", http.StatusInternalServerError)
			case r.URL.Path == replicationPath:
				_, _ = fmt.Fprintf(w, `{"Running":true,"SourceDatacenter":"dc1",%s}`, c.times)
			case atPrimary && c.primaryKnows:
				_, _ = io.WriteString(w, `{"AccessorID":"accessor"}`)
			default:
				http.Error(w, "ACL not found", http.StatusForbidden)
			}
		})
		r, err := client.Replication(t.Context())
		if err != nil || (r.Trouble == "") != (c.trouble == "") || !strings.Contains(r.Trouble, c.trouble) {
			t.Errorf("%s: the trouble is %q, with the error %v", c.name, r.Trouble, err)
		}
		if err := client.Verify(t.Context(), secret.New("token")); err == nil || errors.Is(err, secret.ErrDead) != c.dead {
			t.Errorf("%s: the token gives %v", c.name, err)
		}
	}
}
