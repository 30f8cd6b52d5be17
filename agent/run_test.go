package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/integration/cluster"
	"regkeep/reconcile/undo"
	"regkeep/registry/intent"
	"regkeep/tokens/problem"
)

// served is a node whose Consul and Vault listen on loopback. Its daemon has its sockets, and the real clock.
type served struct {
	*node
	client control.Client
}

func newServed(t *testing.T, settings string) *served {
	t.Parallel()
	n := newNode(t, cluster.StandInOptions{DataDir: t.TempDir()})
	n.env["CONSUL_HTTP_ADDR"] = cluster.ServeStandIn(t, n.StandIn)
	n.env["VAULT_ADDR"] = cluster.ServeStandIn(t, n.vault)
	n.writeSettings(settings)
	return &served{n, control.Client{StateDir: n.path("state")}}
}

// start runs the daemon until stop is called or the test ends, and waits until it is ready.
func (s *served) start() (stop func()) {
	stop = inBackground(s.t.Context(), func(ctx context.Context) { s.must(Run(ctx, s.options())) })
	s.t.Cleanup(stop)
	s.waitStatus("it is ready", func(status *control.Status) bool { return status.Ready })
	return stop
}

func (s *served) reload(settings string) {
	s.writeSettings(settings)
	s.hangups <- syscall.SIGHUP
}

func (s *served) waitStatus(what string, ok func(*control.Status) bool) {
	s.t.Helper()
	cluster.Eventually(s.t, what, func() error {
		status, err := s.client.Status(s.t.Context())
		if err == nil && !ok(status) {
			return fmt.Errorf("the status is %+v", status)
		}
		return err
	})
}

func (s *served) waitOn(id, token string) {
	s.t.Helper()
	s.waitStatus(id+" is on "+token, func(status *control.Status) bool {
		return s.Entries()["service/"+id].Token == token && !status.Troubled()
	})
}

// get returns the answer's status and body, or the error.
func (s *served) get(url, token string) string {
	request, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, url, nil)
	s.must(err)
	request.Header.Set("X-Consul-Token", token)
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body) // the caller judges what came
	return fmt.Sprint(response.StatusCode, " ", string(body))
}

func TestEveryRequestTravelsOverTheSocket(t *testing.T) {
	s := newServed(t, startsAgent+`grace = "0s"`)
	ctx := t.Context()
	_, err := s.client.History(ctx, 1)
	s.wantError(err, "there is no intent log")
	s.register("owner", "web")
	s.plantOrphan("left")
	stop := s.start()

	file, err := s.client.AwaitTokensFile(ctx, cluster.Patience)
	if err != nil || len(file.Tokens) != 1 || !strings.Contains(s.readFile("tokens.json"), "lease-1") {
		t.Errorf("wait: %+v, %v", file, err)
	}
	evict := control.EvictOptions{
		Accessor: cluster.StandInAccessor("owner"), To: "registration", Vouch: control.Topics(),
	}
	if eviction, err := s.client.Evict(ctx, evict, cluster.Patience); err != nil || !eviction.Safe {
		t.Errorf("evict: %+v, %v", eviction, err)
	}
	s.wantOn("web", "lease-1")
	rotation, err := s.client.Rotate(ctx, control.RotateOptions{RevokeNow: true}, cluster.Patience)
	if err != nil || rotation.Entries != 1 || s.Slot("agent") != "lease-2" {
		t.Errorf("rotate: %+v, %v; the slot has %s", rotation, err, s.Slot("agent"))
	}
	s.wantRevoked("lease-1", true)
	_, err = s.client.Rotate(ctx, control.RotateOptions{Name: "other"}, cluster.Patience)
	s.wantError(err, `no token named "other"`)

	s.waitStatus("the orphan is deleted", func(*control.Status) bool {
		deletes, _ := s.client.Deletes(ctx)
		return len(deletes) == 1 && !s.inCatalog("left")
	})
	outcome, err := s.client.Undo(ctx, control.UndoOptions{ID: "left"})
	if err != nil || outcome.Result != undo.InCatalog || !s.inCatalog("left") {
		t.Errorf("undo: %+v, %v", outcome, err)
	}

	settings, err := s.load()
	s.must(err)
	s.must(s.client.ConfirmReload(ctx, settings))
	settings.HTTP = "127.0.0.1:1"
	s.wantError(s.client.ConfirmReload(ctx, settings), "http can change only with a restart")
	settings.Gateway = "127.0.0.1:2"
	s.wantError(s.client.ConfirmReload(ctx, settings), "gateway and http can change only with a restart")

	wantUndoInHistory := func() {
		t.Helper()
		events, err := s.client.History(ctx, 100)
		if !slices.ContainsFunc(events, func(e intent.Event) bool { return e.Action == "undo" }) {
			t.Errorf("the history is %+v, %v", events, err)
		}
	}
	wantUndoInHistory()
	stop()
	wantUndoInHistory()
	if _, err := s.client.Status(ctx); !errors.Is(err, control.ErrNotRunning) {
		t.Errorf("after the stop: %v", err)
	}
	s.wantOn("web", "lease-2")
	s.wantRevoked("lease-2", false)
}

func TestTheListenersServeAcrossAReloadAndWaitForTheirAddress(t *testing.T) {
	const key, nextKey = "0123456789abcdef0123456789abcdef", "fedcba9876543210fedcba9876543210"
	host := cluster.NewSandbox(t).ClaimHost()
	listeners := fromVault + fmt.Sprintf("http = \"%s:19180\"\ngateway = \"%[1]s:18502\"\n", host)
	s := newServed(t, listeners+`gateway_key_file = "DIR/key"`)
	s.writeFile("key", key)
	s.writeFile("next-key", nextKey)
	s.register("owner", "web")
	passes := func(key string) bool {
		return strings.HasPrefix(s.get("http://"+host+":18502/v1/agent/service/web", key), "200")
	}
	isReady := func(*control.Status) bool { return s.get("http://"+host+":19180/readyz", "") == "200 ready\n" }

	stop := s.start()
	if !passes(key) || passes(nextKey) || !isReady(nil) {
		t.Error("the listeners do not answer as the settings say")
	}
	s.reload(listeners + `gateway_key_file = "DIR/next-key"`)
	s.waitStatus("only the next key passes", func(*control.Status) bool { return passes(nextKey) && !passes(key) })
	s.wantError(Run(t.Context(), s.options()), "stop that one")

	stop()
	taken, err := net.Listen("tcp", host+":19180")
	if err != nil {
		t.Fatal(err)
	}
	s.start()
	s.waitStatus("-http is closed", func(status *control.Status) bool { return problem.Config.In(status.Problems) })
	s.must(taken.Close())
	s.waitStatus("-http is open", isReady)
}

func TestAReloadFollowsOtherDirectories(t *testing.T) {
	s := newServed(t, adoptAll)
	s.strand("found")
	s.start()
	s.waitOn("found", "lease-1")

	other := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: t.TempDir()}).DataDir
	s.must(os.WriteFile(other+"/node-id", []byte("99999999-2222-3333-4444-555555555555"), 0o600))
	s.reload(fmt.Sprintf("%s\nconsul_data_dir = %q", adoptAll, other))
	s.waitStatus("the setting is wrong, and the agent's directory is read", func(status *control.Status) bool {
		return problem.DataDir.In(status.Problems) && status.Adopting
	})

	s.must(os.Mkdir(s.path("services"), 0o700))
	s.writeFile("services/declared.json", `{"service":{"name":"declared"}}`)
	s.reload(adoptAll + "\nconsul_namespace = \"default\"\nservices_dir = \"DIR/services\"")
	s.waitOn("declared", "lease-1")
	s.strand("later")
	s.waitOn("later", "lease-1")
}

func TestAFirstStartFailsOnAWrongSetting(t *testing.T) {
	s := newServed(t, "")
	other := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: t.TempDir()}).DataDir
	s.must(os.WriteFile(other+"/node-id", []byte("99999999-2222-3333-4444-555555555555"), 0o600))
	for _, c := range []struct{ setting, words string }{
		{"nonsense = 1", "nonsense"},
		{fmt.Sprintf("http = %q", strings.TrimPrefix(s.env["VAULT_ADDR"], "http://")), "choose a free address"},
		{fmt.Sprintf("consul_data_dir = %q", other), "-consul-data-dir"},
	} {
		s.writeSettings(fromVault + c.setting)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		err := Run(ctx, s.options())
		cancel()
		if !errors.Is(err, config.ErrSetup) || !strings.Contains(err.Error(), c.words) {
			t.Errorf("with %s: %v", c.setting, err)
		}
	}
}

func TestADeletedStateDirectoryIsWrittenAnew(t *testing.T) {
	s := newServed(t, fromVault)
	stop := s.start()
	s.must(os.Rename(s.path("state"), s.path("gone")))
	s.waitStatus("it says so", func(status *control.Status) bool { return problem.State.In(status.Problems) })
	stop()
	s.start()
	if s.vault.Mints() != 1 {
		t.Errorf("%d tokens were minted, so the lease was forgotten", s.vault.Mints())
	}
}

func TestLeasesThatCannotBeWrittenAreOneProblem(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.daemon.state.socket = control.NewSocket(r.path("missing"), nil) // so that nothing listens
		r.must(errors.Join(os.Remove(r.path("state/leases.json")), os.Mkdir(r.path("state/leases.json"), 0o700)))
		r.rotate(control.RotateOptions{})
		r.daemon.mendState()
		naming := slices.DeleteFunc(r.daemon.Status().Problems, func(p problem.Problem) bool {
			return !strings.Contains(p.Message, "leases.json")
		})
		if len(naming) != 1 {
			t.Errorf("the problems are %v", naming)
		}
	})
}
