package integration

import (
	"testing"
	"time"
)

func TestConsulAndVaultOverUnixSockets(t *testing.T) {
	t.Parallel()
	l := &lead{node: newOrphanNode(t, 1)}
	vault := l.StartDurableVault()
	l.vault, l.sink = vault.Vault, l.Path("sink")
	consulAddr := l.Agent.ListenUnix()
	flags := append(l.tokenLogin("web"), "-vault-addr", vault.SocketAddr, "-grace", "100ms",
		"-vault-creds", vault.AddRole("web", l.policy, time.Hour, time.Hour))
	l.daemon = l.Agent.NewDaemon(flags...)
	l.daemon.ConsulAddr = consulAddr

	l.start("-token-sink", l.sink)
	l.rotateFromVault()
	l.plantOrphan("for-the-daemon")
	l.Agent.WaitServices("web-1", "web-2")
	l.daemon.WaitHealthy()
	l.daemon.Stop()

	l.plantOrphan("for-cleanup")
	args := append([]string{"cleanup", "-apply", "-json", "-cleanup-token-file", l.cleanupFile}, flags...)
	wantRemoved(t, l.StartRegkeep([]string{"CONSUL_HTTP_ADDR=" + consulAddr}, args...).Result(), "catalog-only", "for-cleanup")
	l.Agent.WaitServices("web-1", "web-2")
}
