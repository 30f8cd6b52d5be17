package guard

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// refusingAgent no longer knows the owner's token.
type refusingAgent struct{ *scriptedAgent }

func (a refusingAgent) Register(ctx context.Context, token secret.Token, kind registry.Kind, body json.RawMessage) error {
	if token.Reveal() != "ours" && token.Reveal() != "team" {
		return secret.ErrDead
	}
	return a.scriptedAgent.Register(ctx, token, kind, body)
}

func TestAnOwnersWriteIsRepeatedUnderOurTokenOnlyIfThatMayBeLent(t *testing.T) {
	refusal := errors.New("refused")
	lends := func(token string, err error) func(_, _ *registry.Entry) (secret.Token, error) {
		return func(_, _ *registry.Entry) (secret.Token, error) { return secret.New(token), err }
	}
	for name, c := range map[string]struct {
		lend      func(e, service *registry.Entry) (secret.Token, error)
		wantPort  int
		wantToken string
		wantErr   error
	}{
		"it may":          {lends("ours", nil), 2, "ours", nil},
		"another name's":  {lends("team", nil), 2, "team", nil},
		"it may not":      {lends("", refusal), 1, "ours", refusal},
		"nobody is asked": {nil, 1, "ours", ErrUnsettled},
	} {
		a := &scriptedAgent{t: t, dir: t.TempDir()}
		a.must(errors.Join(os.Mkdir(filepath.Join(a.dir, "services"), 0o700), os.Mkdir(filepath.Join(a.dir, "checks"), 0o700)))
		a.service("old", 1)
		mirror, err := datadir.Dir{Path: a.dir}.Follow(func() {})
		a.must(err)
		t.Cleanup(mirror.Close)
		a.mirror = mirror
		files, err := mirror.Read()
		a.must(err)
		u := &registry.Unit{Head: files.Entries[registry.ServiceKey("web")]}
		a.steps = append(a.steps, func(a *scriptedAgent) {
			a.service("theirs", 2)
			a.catchUp()
			a.service("ours", 1)
		})

		synctest.Test(t, func(t *testing.T) {
			g := &Guard{Agent: refusingAgent{a}, Mirror: mirror, Token: secret.New("ours"), Lend: c.lend}
			_, err = g.Replay(t.Context(), u, u)
		})

		var stored struct {
			Token   string
			Service struct{ Port int }
		}
		content, readErr := os.ReadFile(filepath.Join(a.dir, "services", "web"))
		a.must(errors.Join(readErr, json.Unmarshal(content, &stored)))
		if stored.Service.Port != c.wantPort || stored.Token != c.wantToken || !errors.Is(err, c.wantErr) {
			t.Errorf("%s: got %+v and %v", name, stored, err)
		}
	}
}

// A service and its sidecar are one request, so a refusal does not say whose token was refused.
func TestASidecarIsLentATokenOnceItsServiceHasBeen(t *testing.T) {
	team := secret.New("team")
	service := &registry.Entry{Key: registry.ServiceKey("web"), Token: secret.New("dead")}
	sidecar := &registry.Entry{Key: registry.ServiceKey(registry.SidecarID("web")), Token: secret.New("dead too")}
	g := &Guard{Token: secret.New("ours"), Lend: func(_, _ *registry.Entry) (secret.Token, error) { return team, nil }}
	r := newRace(g, &registry.Unit{Head: service})
	r.want = registry.Set{service.Key: service, sidecar.Key: sidecar}

	for refusals := range 2 {
		if r.want[sidecar.Key].Token == team {
			t.Errorf("the sidecar was lent a token after %d refusals, when its own might still work", refusals)
		}
		r.lend([]*registry.Entry{r.want[service.Key], r.want[sidecar.Key]})
	}

	for key, e := range r.want {
		if e.Token != team {
			t.Errorf("%s was lent no token", key.ID)
		}
	}
}
