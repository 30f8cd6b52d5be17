package servers

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"regkeep/agent/connect"
	"regkeep/agent/setup/model"
	"regkeep/tokens/secret"
)

// standIn answers by the end of a request's path, and with 404 if it has no answer. It records what it is asked.
type standIn struct {
	answers map[string]string
	asked   []string
}

func (s *standIn) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	s.asked = append(s.asked, r.Method+" "+filepath.Base(r.URL.Path))
	answer, known := s.answers[r.Method+" "+filepath.Base(r.URL.Path)]
	if !known {
		w.WriteHeader(http.StatusNotFound)
	}
	_, _ = io.WriteString(w, answer)
	return w.Result(), nil
}

func (*standIn) CloseIdleConnections() {}

func (s *standIn) api() *api {
	return &api{title: "Vault", token: secret.New("admin"), endpoint: connect.Endpoint{URL: &url.URL{}, Transport: s}}
}

func TestASecretIDIsMadeOnlyIfNoneWasHandedOut(t *testing.T) {
	t.Parallel()
	const one, labelled = `{"data": {"keys": ["accessor"]}}`, `{"data": {"metadata": {"regkeep_setup": "X"}}}`
	const destroys, makes = "PUT destroy", "PUT secret-id"
	for name, c := range map[string]struct {
		file, listed, lookedUp string
		asked                  bool
		writes                 []string
	}{
		"the role has none":                  {writes: []string{makes}},
		"the role has one":                   {listed: one},
		"a second is asked for":              {listed: one, asked: true, writes: []string{makes}},
		"the folder has a good one":          {file: secretIDName, listed: one, lookedUp: labelled, asked: true},
		"the folder's has been destroyed":    {file: secretIDName, listed: one},
		"a killed run has lost one":          {".pending-X", one, labelled, false, []string{destroys, makes}},
		"a killed run did not make this one": {".pending-Y", one, labelled, false, []string{makes}},
	} {
		vault := &standIn{answers: map[string]string{
			"GET secret-id": c.listed, "PUT lookup": c.lookedUp, destroys: "", makes: `{"data": {"secret_id": "new"}}`,
		}}
		f := &folder{node: model.Node{Name: "a", AppRoleMount: "approle", AppRole: "a"}, path: t.TempDir()}
		role := &object{ref: ref{loginRole, appRolePath(f.node)}, node: "a"}
		r := runWith(role, role, Setup{NewSecretID: c.asked})
		r.vault, r.labels = vault.api(), map[string]secretIDLabels{}
		if c.file != "" {
			f.had = []string{c.file}
			if err := os.WriteFile(filepath.Join(f.path, c.file), []byte("old"), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		err := r.examineSecretID(t.Context(), f)
		if err == nil && f.makes {
			err = r.makeSecretID(t.Context(), f)
		}
		writes := slices.DeleteFunc(vault.asked, func(asked string) bool { return asked != destroys && asked != makes })
		if err != nil || !slices.Equal(writes, c.writes) {
			t.Errorf("%s: got %q and %v, want %q", name, writes, err, c.writes)
		}
	}
}

func TestAMissingRightStopsEveryWrite(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ consul, vault, want string }{
		{`[{"Allow": false}]`, `["root"]`, `acl = "write"`},
		{`[{"Allow": true}]`, `["create", "update"]`, `"sudo" on sys/auth/approle`},
		{`[{"Allow": true}]`, `["update", "sudo"]`, "it was written"},
	} {
		servers := &standIn{answers: map[string]string{
			"POST authorize": c.consul, "PUT capabilities-self": `{"data": {"sys/auth/approle": ` + c.vault + `}}`,
		}}
		r := &run{consul: servers.api(), vault: servers.api()}
		_, err := r.apply(t.Context(), []*step{{
			writesConsul: true, needs: toWrite(mountBody{}.authMount("approle"), ""),
			do: func(context.Context) error { return &refusal{message: "it was written"} },
		}})
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %s", err, c.want)
		}
	}
}

func TestAnEngineKeepsItsConfigurationUnlessTheFlagDiffers(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		flag, address string
		isWritten     bool
	}{{"", "new:8500", false}, {"http://old:8500", "old:8500", false}, {"http://new:8500", "new:8500", true}} {
		access := accessBody{Address: "old:8500", Scheme: "http"}.object("consul")
		token := wantedToken(model.ConsulToken{Description: ` That Vault's ID is "".`})
		r := &run{found: objects{access.ref: access, token.ref: token}, wanted: objects{}}
		r.EngineAddr = c.flag
		r.wantEngine(model.Engine{Mount: "consul", Scheme: "http", Address: c.address})
		if isWritten := r.wanted[access.ref] != nil; isWritten != c.isWritten {
			t.Errorf("with the flag %q, it is written: %t", c.flag, isWritten)
		}
	}
}
