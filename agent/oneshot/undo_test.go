package oneshot

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"regkeep/agent/config"
	"regkeep/integration/cluster"
	"regkeep/reconcile/undo"
	"regkeep/registry/intent"
)

func TestAnUndoWithoutADaemonBorrowsItsTokensAndGivesThemBack(t *testing.T) {
	dir := t.TempDir()
	consul := cluster.NewStandIn(t, cluster.StandInOptions{DataDir: t.TempDir(), Version: "1.16.4"})
	vault := cluster.NewStandInVault(consul)
	for name, text := range map[string]string{"vault-token": "vault", "regkeep.hcl": fmt.Sprintf(`
		consul_addr         = %q
		vault_addr          = %q
		vault_token_file    = "%s/vault-token"
		state_dir           = %[3]q
		vault_creds         = "consul/creds/web"
		cleanup_vault_creds = "consul/creds/cleanup"
	`, cluster.ServeStandIn(t, consul), cluster.ServeStandIn(t, vault), dir)} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	settings, err := config.Describe(filepath.Join(dir, "regkeep.hcl"))
	if err != nil {
		t.Fatal(err)
	}
	deleted := intent.Deleted{
		Node: cluster.StandInNode, ServiceID: "web-1", Row: []byte(`{"ID":"web-1","Service":"web","Port":80}`),
	}

	undone, err := UndoAll(t.Context(), settings, hclog.NewNullLogger(), []intent.Deleted{deleted, deleted}, "")
	if err != nil || undone[0].Result != undo.InCatalog || undone[1].Result != undo.Exists {
		t.Fatalf("got %+v, %v", undone, err)
	}
	if !strings.Contains(undone[0].Detail, "no daemon runs") || consul.Entries()["service/web-1"].InCatalog != "80" {
		t.Errorf("got %+v, and the node has %v", undone[0], consul.Entries())
	}

	vault.Fail("/v1/consul/creds/cleanup", http.StatusForbidden)
	_, err = UndoAll(t.Context(), settings, hclog.NewNullLogger(), nil, "")
	if err == nil || !strings.Contains(err.Error(), "get the cleanup token") {
		t.Errorf("without a cleanup token: %v", err)
	}
	for _, token := range []string{"lease-1", "lease-2", "lease-3"} {
		if _, revoked := vault.Revocation(token); !revoked {
			t.Errorf("%s was left alive", token)
		}
	}
}
