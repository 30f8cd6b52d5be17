package reconcile_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/reconcile"
	"regkeep/reconcile/scope"
	"regkeep/tokens/secret"
)

var histories = flag.Uint64("histories", 12, "seeds that the controller's property test tries")

// history makes random things happen to a node, and knows what its owners want.
type history struct {
	*rig
	random  *rand.Rand
	current string
	tokens  int
	minted  []secret.Fingerprint
	// wanted has the port of each service, and the status of each check.
	wanted map[string]string
	owners map[string]string // the service of each check
	events []string
}

func (h *history) pick(choices ...string) string { return choices[h.random.IntN(len(choices))] }

// anyToken is the current one, or someone else's that dies at once.
func (h *history) anyToken() (token string, done func()) {
	if h.random.IntN(2) == 0 {
		return h.current, func() {}
	}
	h.tokens++
	token = fmt.Sprint("theirs-", h.tokens)
	h.Mint(token)
	h.minted = append(h.minted, secret.New(token).Fingerprint())
	return token, func() { h.Revoke(token) }
}

func (h *history) send(token, path, body string) {
	h.events = append(h.events, fmt.Sprint(time.Now().Format("04:05.000 "), token, " ", path, " ", body))
	h.put(token, path, body)
}

func (h *history) registerService(id string) {
	token, done := h.anyToken()
	defer done()
	port, check := fmt.Sprint(1+h.random.IntN(3)), "check/service:"+id
	h.send(token, "/v1/agent/service/register", fmt.Sprintf(`{"ID":%q,"Name":"web","Port":%s,"Check":{"TTL":"24h","Status":"passing"}}`, id, port))
	h.wanted["service/"+id], h.owners[check] = port, id
	if h.wanted[check] == "" {
		h.wanted[check] = "passing"
	}
}

// registerSharedCheck gives one check ID to this service or that, or to the node.
func (h *history) registerSharedCheck(id string) {
	if h.wanted["service/"+id] == "" {
		id = ""
	}
	h.send(h.current, "/v1/agent/check/register", fmt.Sprintf(`{"Name":"shared","ServiceID":%q,"TTL":"24h","Status":"warning"}`, id))
	h.wanted["check/shared"], h.owners["check/shared"] = "warning", id
}

func (h *history) happen() {
	id := h.pick("a", "b", "Web", "Web-sidecar-proxy", "d.e f")
	exists, inPath := h.wanted["service/"+id] != "", strings.ReplaceAll(id, " ", "%20")
	switch choice := h.random.IntN(12); {
	case choice == 0:
		h.tokens++
		h.current = fmt.Sprint("token-", h.tokens)
		h.rotate(h.current)
		h.minted = append(h.minted, secret.New(h.current).Fingerprint())
	case choice == 1:
		h.plant(fmt.Sprint("planted-", h.random.Uint32()))
	case choice == 2:
		h.registerSharedCheck(id)
	case choice == 3:
		path := h.pick("/v1/health/", "/v1/agent/services")
		h.Fail(path, http.StatusInternalServerError)
		time.Sleep(time.Duration(h.random.IntN(1500)) * time.Millisecond)
		h.Fail(path, 0)
	case choice < 6 || !exists:
		h.registerService(id)
	case choice < 8:
		h.send("owner", "/v1/agent/service/deregister/"+inPath, "")
		maps.DeleteFunc(h.wanted, func(key, _ string) bool { return key == "service/"+id || h.owners[key] == id })
	case choice == 8:
		h.send("owner", "/v1/catalog/deregister", fmt.Sprintf(`{"ServiceID":%q}`, id))
	default:
		word := h.pick("pass", "warn", "fail")
		h.send("owner", "/v1/agent/check/"+word+"/service:"+inPath, "")
		h.wanted["check/service:"+id] = map[string]string{"pass": "passing", "warn": "warning", "fail": "critical"}[word]
	}
}

// revokeReleased ends each replaced token as soon as the controller allows.
func (h *history) revokeReleased(in reconcile.Input, report reconcile.Report) {
	for _, token := range in.Names[0].Held[1:] {
		if mayRevoke(report, token) {
			h.Revoke(token.Reveal())
		}
	}
}

// Whatever happens, in whatever order, the controller ends where one full sync of a
// new controller does: with nothing to do, and with the same report.
func TestAnyOrderOfEventsEndsAsOneFullSyncDoes(t *testing.T) {
	t.Parallel()
	for seed := range *histories {
		withRig(t, "1.16.4", func(r *rig) {
			r.options.Rules.Adopt = scope.Globs{"*"}
			h := &history{rig: r, random: rand.New(rand.NewPCG(seed, 11)), current: "token-0", wanted: map[string]string{}, owners: map[string]string{}}
			h.minted = append(h.minted, secret.New(h.current).Fingerprint())
			r.afterStep = h.revokeReleased
			r.start()
			for range 40 {
				h.happen()
				time.Sleep(time.Duration(h.random.ExpFloat64() * float64(300*time.Millisecond)))
			}
			// The owners of other tokens show that they are not locked out.
			time.Sleep(5 * time.Minute)
			h.sendHeartbeats()
			time.Sleep(time.Minute)
			if err := h.compare(); err != nil {
				t.Fatalf("seed %d: %v\n%s", seed, err, strings.Join(h.events, "\n"))
			}
		})
	}
}

func (h *history) sendHeartbeats() {
	for key, status := range h.wanted {
		if id, isCheck := strings.CutPrefix(key, "check/"); isCheck {
			word := map[string]string{"passing": "pass", "warning": "warn", "critical": "fail"}[status]
			h.send("owner", "/v1/agent/check/"+word+"/"+strings.ReplaceAll(id, " ", "%20"), "")
		}
	}
}

func (h *history) compare() error {
	got := map[string]string{}
	for key, e := range h.Entries() {
		got[key] = e.AtAgent
	}
	if wrong := h.wrong(h.current); len(wrong) > 0 || !maps.Equal(got, h.wanted) {
		return fmt.Errorf("wrong are %v; the node has %v, and its owners want %v", wrong, h.Entries(), h.wanted)
	}
	stepwise := h.last()
	h.stop()
	fresh := reconcile.New(h.options)
	defer fresh.Close()
	h.name.Held = []secret.Token{secret.New(h.current), secret.New("replaced")} // so that the first reading is consistent
	whole := fresh.Pass(h.t.Context(), h.input())
	if !whole.Complete || whole.Moves+whole.Repairs+len(whole.Orphans)+len(stepwise.Orphans) > 0 || stepwise.Busy || stepwise.Unconfirmed ||
		!reflect.DeepEqual(whole.Entries, stepwise.Entries) ||
		!slices.Equal(slices.Sorted(whole.TokensInUse()), slices.Sorted(stepwise.TokensInUse())) {
		return fmt.Errorf("the steps end with\n%+v\nand a full sync with\n%+v", stepwise, whole)
	}
	for _, token := range h.minted {
		if got, want := stepwise.Use(token), whole.Use(token); got != want {
			return fmt.Errorf("the use of %s is %+v after the steps, and %+v after a full sync", token, got, want)
		}
	}
	return nil
}
