package integration

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"testing"

	"regkeep/integration/cluster"
	"regkeep/reconcile/guard"
	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// hookedAgent runs a function of the test's in place of each registration.
type hookedAgent struct {
	guard.Agent
	around func(register func() error) error
}

func (a hookedAgent) Register(ctx context.Context, token secret.Token, kind registry.Kind, body json.RawMessage) error {
	return a.around(func() error { return a.Agent.Register(ctx, token, kind, body) })
}

// With central service configuration the agent writes each proxy's files twice. A
// guard that is too late to read the first must not take it for an owner's update,
// and must still report one that really was overwritten.
func TestGuardTellsTheAgentsEchoFromALostUpdate(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		central bool
		owner   string // what it does just before the replay
		want    error
	}{
		"an echo":                {true, "", nil},
		"an owner and echoes":    {true, "update", guard.ErrLost},
		"a revival and its echo": {true, "deregister", guard.ErrLost},
		"an owner, no echo":      {false, "update", guard.ErrLost},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRaceRig(t, fmt.Sprintf("enable_central_service_config = %t", c.central))
			prompt := r.guard.Mirror
			// The first service makes the folder. Until that is watched, two writes can look like one.
			r.Agent.Register(r.own, object{"Name": "bait"})
			r.Agent.Deregister("bait")
			// stored sends a registration of the proxy, and waits for the agent's writes of it.
			stored := func(send func() error) error {
				_, log, err := prompt.Record(datadir.Selection{}, func(*registry.Entry) bool { return false })
				if err != nil {
					return err
				}
				defer log.Close()
				err, left := send(), 1
				if c.central {
					left++
				}
				cluster.Eventually(t, "the agent has stored the proxy", func() error {
					events, err := log.Next()
					left -= len(events)
					if left > 0 {
						return fmt.Errorf("%d more writes are due", left)
					}
					return err
				})
				return err
			}
			owner := func(port int) error {
				return stored(func() error {
					r.Agent.Register(r.own, object{"ID": "proxy", "Name": "web-proxy", "Kind": "connect-proxy", "Port": port,
						"Proxy": object{"DestinationServiceName": "web", "DestinationServiceID": "web-1"}})
					return nil
				})
			}
			if err := owner(1); err != nil {
				t.Fatal(err)
			}

			// As if it had no CPU, a mirror reads nothing while its callback blocks, and
			// pins nothing while its path leads nowhere.
			link, away := r.Path("link"), r.Path("away")
			if err := os.Symlink(r.Agent.DataDir, link); err != nil {
				t.Fatal(err)
			}
			stall, stalled := make(chan chan struct{}, 1), make(chan struct{})
			late, err := datadir.Dir{Path: link}.Follow(func() {
				select {
				case resume := <-stall:
					close(stalled)
					<-resume
				default:
				}
			})
			if err != nil {
				t.Fatal(err)
			}
			defer late.Close()
			r.guard.Mirror, r.guard.Agent = late, hookedAgent{r.client, func(register func() error) (err error) {
				resume := make(chan struct{})
				defer close(resume)
				stall <- resume
				r.Agent.Register(r.own, object{"Name": "bait"})
				<-stalled
				if err := os.Rename(link, away); err != nil {
					return err
				}
				switch c.owner {
				case "update":
					err = owner(2)
				case "deregister":
					r.Agent.Deregister("proxy")
				}
				return errors.Join(err, stored(register), os.Rename(away, link))
			}}
			files, err := late.Read()
			if err != nil {
				t.Fatal(err)
			}
			unit := files.Entries.Units(r.guard.MarksSidecars)[0]

			raced, err := r.guard.Replay(t.Context(), unit, unit)

			if raced != (c.owner != "") || !errors.Is(err, c.want) {
				t.Errorf("got raced %t and %v, want %v", raced, err, c.want)
			}
			if token := r.Agent.Stored()["service/proxy"].Token; token.Secret != r.ours.Secret {
				t.Errorf("the proxy is on %s, not on the new token", token.Fingerprint())
			}
		})
	}
}
