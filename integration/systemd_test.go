package integration

import (
	"fmt"
	"net"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

func systemdAnalyze(t *testing.T, args ...string) string {
	t.Helper()
	tool, err := exec.LookPath("systemd-analyze")
	if err != nil {
		t.Fatalf("%v\nInstall systemd 250 or later, as with `apt-get install systemd`. It need not be running.", err)
	}
	out, err := exec.Command(tool, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("systemd-analyze %q (250 or later is needed): %v\n%s", args, err, out)
	}
	return string(out)
}

func TestUnitsAreValidAndHardened(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string]struct{ service, socket []string }{
		"defaults": {},
		"awkward": {
			service: []string{"-user", "svc-consul", "-config", "/etc/a b/100%z.hcl", "-state-dir", "/srv/a b%z", "-token-sink", "/etc/c d%z/token"},
			socket:  []string{"-gateway", "unix:///run/a b%z.sock", "-user", "nomad"},
		},
		"tcp": {service: []string{"-state-dir", "/var/lib/regkeep/b"}, socket: []string{"-gateway", "[::1]:8501"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.NewSandbox(t)
			service := s.WriteFile("regkeep.service", s.Init("systemd", append(flags.service, "-bin", s.JobBinary())...))
			socket := s.WriteFile("regkeep.socket", s.Init("systemd-socket", flags.socket...))

			// A line that systemd ignores is only a warning. Those about the machine's own units are not ours.
			if out := systemdAnalyze(t, "verify", service, socket); strings.Contains(out, "regkeep") {
				t.Errorf("systemd-analyze verify:\n%s", out)
			}
			out := systemdAnalyze(t, "security", "--offline=true", service)
			match := regexp.MustCompile(`exposure level for regkeep.service: ([\d.]+)`).FindStringSubmatch(out)
			if match == nil {
				t.Fatalf("no score in:\n%s", out)
			}
			if score, err := strconv.ParseFloat(match[1], 64); err != nil || score > 3.0 {
				t.Errorf("the exposure is above 3.0:\n%s", out)
			}
		})
	}
}

func TestDropInsAreValid(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	config := s.WriteFile("regkeep.hcl", `agent_tokens_file = "/etc/consul.d/tokens.json"
token "a" {
  token_file       = "/a"
  agent_slots      = ["agent"]
  token_sink       = "/run/a b%z/token"
  token_sink_group = "payments"
}`)
	service := s.WriteFile("regkeep.service", s.Init("systemd", "-bin", s.JobBinary()))
	s.WriteFile("regkeep.service.d/tokens.conf", s.Init("systemd-tokens", "-config", config))
	consul := s.WriteFile("consul.service", "[Service]\nType=notify\nExecStart=/bin/true\n")
	s.WriteFile("consul.service.d/regkeep.conf", s.Init("systemd-consul", "-bin", s.JobBinary(), "-state-dir", "/srv/a b%z"))
	watch := s.WriteFile("regkeep-consul-start.service", s.Init("systemd-consul-start", "-bin", s.JobBinary(), "-config", "/etc/a b%z.hcl"))

	out := systemdAnalyze(t, "verify", service, consul, watch)
	if strings.Contains(out, "regkeep") || strings.Contains(out, "consul") {
		t.Errorf("systemd-analyze verify:\n%s", out)
	}
	// That shows that the drop-in was read, and that it lifts the service's ban on this call.
	if out := systemdAnalyze(t, "security", "--offline=true", service); !regexp.MustCompile(`@privileged .*fchown`).MatchString(out) {
		t.Errorf("the service may not give a file to a group:\n%s", out)
	}
}

func TestSystemdIsNotifiedWhileConsulIsDown(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	socket, err := net.ListenUnixgram("unixgram", &net.UnixAddr{Name: s.Path("notify")})
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	next := func() string {
		t.Helper()
		message := make([]byte, 256)
		_ = socket.SetReadDeadline(time.Now().Add(cluster.Patience)) // Read reports a closed socket.
		n, err := socket.Read(message)
		if err != nil {
			t.Fatalf("wait for a notification: %v", err)
		}
		return string(message[:n])
	}
	expect := func(want string) {
		t.Helper()
		for deadline := time.Now().Add(cluster.Patience); ; {
			if got := next(); got == want {
				return
			} else if got != "WATCHDOG=1" || time.Now().After(deadline) {
				t.Fatalf("got %q, want %q", got, want)
			}
		}
	}

	daemon := s.StartRegkeep([]string{"NOTIFY_SOCKET=" + s.Path("notify"), "WATCHDOG_USEC=400000"},
		"agent", "-state-dir", s.Path("state"), "-consul-addr", s.ClaimHost()+":18500")

	expect("READY=1")
	if result := s.Regkeep("status", "-state-dir", s.Path("state")); result.Code != 3 {
		t.Errorf("once ready, the daemon should answer that Consul is down: %s", result)
	}
	for range 3 {
		expect("WATCHDOG=1")
	}
	daemon.Signal(syscall.SIGTERM)
	expect("STOPPING=1")
	if result := daemon.Result(); result.Code != 0 {
		t.Errorf("on SIGTERM: %s", result)
	}
}

func TestHangupAppliesOnlyAGoodConfig(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	printed := n.Init("config", "-token-file", n.tokenFile, "-cleanup-token-file", n.cleanupFile)
	config := n.WriteFile("regkeep.hcl", printed)
	n.Agent.RegisterPassing(n.token, "web-1")
	daemon := n.Agent.StartDaemon("-config", config)
	daemon.WaitStatus("regkeep has seen the service", func(s cluster.Status) bool { return s.Entry("web-1").InScope })
	reload := func(content string) {
		n.WriteFile(config, content)
		daemon.Signal(syscall.SIGHUP)
	}

	// Each would also make it a dry run, which moves nothing.
	for mention, bad := range map[string]string{"overlap": `overlap = "soon"`, "restart": fmt.Sprintf("http = %q", n.ClaimHost()+":19180")} {
		reload(printed + "dry_run = true\n" + bad)
		daemon.WaitStatus("the reload is refused", func(s cluster.Status) bool {
			return slices.ContainsFunc(s.Problems, func(p cluster.Problem) bool { return p.Code == "config" && strings.Contains(p.Message, mention) })
		})
		n.rotate()
	}

	other := n.Mint(n.policy)
	reload(strings.Replace(printed, n.tokenFile, n.WriteFile("other-token", other.Secret), 1))
	n.Agent.WaitAllOn(other)
	daemon.WaitHealthy()
}

func TestTerminateDoesNotWaitForAServer(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.Agent.RegisterPassing(n.token, "web-1")
	daemon := n.startDaemon()
	// A move is under way, and the agent's answer does not come until the test is over.
	arrived, over := make(chan struct{}, 1), t.Context().Done()
	daemon.Consul.Before("/v1/agent/service/register", func(cluster.Request) {
		select {
		case arrived <- struct{}{}:
		default:
		}
		<-over
	})
	n.replaceToken()
	select {
	case <-arrived:
	case <-time.After(cluster.Patience):
		t.Fatal("no move began")
	}

	start := time.Now()
	daemon.Stop()
	t.Logf("stopped after %s", time.Since(start))

	if err := n.Agent.ServicesAre("web-1"); err != nil {
		t.Error(err)
	}
	if result := daemon.Run("log"); result.Code != 0 {
		t.Errorf("the state was not left readable: %s", result)
	}
}
