package undo

import (
	"context"
	"encoding/json"
	"errors"
	"testing"
	"time"

	"regkeep/reconcile/scope"
	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
	"regkeep/registry/rights"
	"regkeep/tokens/secret"
)

const (
	plain = `{"Service":{"ID":"web","Service":"web"}}`
	proxy = `{"Service":{"ID":"web","Service":"web","Kind":"connect-proxy",
		"Proxy":{"DestinationServiceName":"app","Upstreams":[{"DestinationName":"db"}]}}}`
	check = `{"Check":{"CheckID":"ttl","ServiceID":"web"},"ChkType":{"TTL":1000000000}}`
)

func fileOn(token, definition string) intent.DeletedFile {
	file := intent.DeletedFile{Kind: registry.KindService, Definition: json.RawMessage(definition)}
	if definition == check {
		file.Kind = registry.KindCheck
	}
	file.Token = new(secret.New(token).Fingerprint())
	return file
}

func TestAnEntryGoesBackOnlyOnATokenThatItMayHave(t *testing.T) {
	type files = []intent.DeletedFile
	named, old := fileOn("forgotten", proxy), fileOn("", proxy)
	named.Role, old.Token = "team", nil
	gone := named
	gone.Role = "former"
	for name, c := range map[string]struct {
		files           files
		adopt, noDaemon bool
		to, want        string // want is "" for the catalog
	}{
		"on a team's token":             {files: files{fileOn("team", proxy), fileOn("team", check)}, want: "team"},
		"with the name in its record":   {files: files{named}, want: "team"},
		"on a name that is gone":        {files: files{gone}},
		"with a check of another name":  {files: files{fileOn("registration", plain), fileOn("team", check)}},
		"on someone else's token":       {files: files{fileOn("theirs", plain)}},
		"with no token":                 {files: files{fileOn("", plain)}},
		"adopted":                       {files: files{fileOn("theirs", plain)}, adopt: true, want: "registration"},
		"adopted, with reads to gain":   {files: files{fileOn("theirs", proxy)}, adopt: true},
		"unknown, with reads to gain":   {files: files{old}},
		"given a name by the operator":  {files: files{fileOn("theirs", proxy)}, to: "team", want: "team"},
		"with only a borrowed token":    {files: files{named}, noDaemon: true},
		"with a name, and yet borrowed": {files: files{named}, noDaemon: true, to: "team"},
	} {
		t.Run(name, func(t *testing.T) {
			policy := scope.Policy{Held: map[secret.Fingerprint]intent.Holder{}}
			for _, role := range []string{"registration", "team"} {
				token := secret.New(role)
				policy.Names = append(policy.Names, scope.Name{Role: role, Current: &token})
				policy.Held[token.Fingerprint()] = intent.Holder{Role: role}
			}
			if c.adopt {
				policy.Adopt = scope.Globs{"web"}
			}
			u := Undo{To: c.to, Daemon: &Daemon{Policy: policy, Mirror: new(datadir.Mirror)}}
			u.Daemon.Token = func(_ context.Context, role string) (secret.Token, error) { return secret.New(role), nil }
			if c.noDaemon {
				u.Daemon = nil
			}
			d := intent.Deleted{Node: "n", ServiceID: "web", Files: c.files}

			got, err := u.placeFor(t.Context(), d, unitOf(d, true), registry.NewView(nil, nil))

			if err != nil || got.token != secret.New(c.want) || got.atAgent != (c.want != "") || got.atAgent == (got.refusal != nil) {
				t.Errorf("got %+v and %v, want %q", got, err, c.want)
			}
		})
	}
}

func TestNothingThatWasOnAWithdrawnTokenGoesBack(t *testing.T) {
	current, leaked := secret.New("registration"), secret.New("leaked").Fingerprint()
	for _, to := range []string{"", "registration"} {
		policy := scope.Policy{Names: []scope.Name{{Role: "registration", Current: &current}}}
		policy.Adopt = scope.Globs{"web"}
		u := Undo{To: to, Daemon: &Daemon{
			Policy: policy, Mirror: new(datadir.Mirror), Withdrawn: map[secret.Fingerprint]intent.Withdrawal{leaked: {At: time.Now()}},
			Token: func(context.Context, string) (secret.Token, error) { return current, nil },
		}}
		d := intent.Deleted{Node: "n", ServiceID: "web", Files: []intent.DeletedFile{fileOn("leaked", plain)}}

		got, err := u.placeFor(t.Context(), d, unitOf(d, true), registry.NewView(nil, nil))

		if !errors.Is(err, rights.ErrWithdrawn) {
			t.Errorf("with -to %q: got %+v and %v", to, got, err)
		}
	}
}
