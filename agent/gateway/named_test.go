package gateway

import (
	"net/http"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"regkeep/tokens/secret"
)

type fixedToken string

func (f fixedToken) Current() (secret.Token, bool)     { return secret.New(string(f)), true }
func (fixedToken) Suspect()                            {}
func (fixedToken) TimeLeft(secret.Token) time.Duration { return 0 }

func TestEachKeyIsSwappedForItsOwnToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const redKey, sharedKey = "red-0123456789abcdef", "shared-0123456789abcdef"
		r, dir := newRig(t, nil), t.TempDir()
		r.UseNamed([]Named{
			r.team,
			{"red", writeKeys(t, filepath.Join(dir, "red"), redKey+"\n"+sharedKey), fixedToken("red-token")},
			{"blue", writeKeys(t, filepath.Join(dir, "blue"), sharedKey), fixedToken("blue-token")},
			{"green", filepath.Join(dir, "missing"), fixedToken("green-token")},
		})
		sent := func(key string) string {
			r.ask(t.Context(), http.MethodGet, "/v1/kv/a", http.Header{tokenHeader: {key}}, "")
			if got := r.take(); len(got) > 0 {
				return got[0].Header.Get(tokenHeader)
			}
			return "nothing"
		}
		for key, want := range map[string]string{testKey: testToken, redKey: "red-token", sharedKey: "nothing", "another": "another"} {
			if got := sent(key); got != want {
				t.Errorf("for %s, Consul got %s, want %s", key, got, want)
			}
		}
		if faults := r.KeyFaults(); len(faults) != 2 || faults[0].Role != "blue" || faults[1].Role != "green" {
			t.Errorf("the faults are %+v", faults)
		}

		r.UseNamed(nil)
		if got := sent(redKey); got != "nothing" {
			t.Errorf("for the key of a name that has gone, Consul got %s", got)
		}
	})
}
