package integration

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"regkeep/integration/cluster"
)

// Every file is saved as on Windows, and all are replaced at once by swapping a
// link to their directory.
func TestEveryFileWorksAsPeopleSaveIt(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	current, gateway := n.Path("current"), n.ClaimHost()+":18501"
	publish := func(version int) (key string) {
		key, n.token = n.Secret("a gateway key", cluster.UUID()), n.Mint(n.policy)
		dir := n.Path(fmt.Sprint("version-", version))
		for name, content := range map[string]string{
			"token": n.token.Secret, "key": key,
			"services/web.hcl": fmt.Sprintf("service {\nname = \"web\"\nport = %d\n}", version),
			"regkeep.hcl": fmt.Sprintf("token_file = \"%[1]s/token\"\ngateway_key_file = \"%[1]s/key\"\nservices_dir = \"%[1]s/services\"\ngateway = %[2]q\ngc = %[3]t",
				current, gateway, version == 1),
		} {
			n.WriteFile(filepath.Join(dir, name), "\ufeff  "+strings.ReplaceAll(content, "\n", " \r\n\t")+" \r\n\r\n")
		}
		if err := errors.Join(os.Symlink(dir, current+".new"), os.Rename(current+".new", current)); err != nil {
			t.Fatal(err)
		}
		return key
	}
	inForce := func(version int, key string) {
		cluster.Eventually(t, "the files are in force", func() error {
			if port := fmt.Sprint(n.Agent.Catalog().Services["web"]["Port"]); port != fmt.Sprint(version) {
				return errors.New("the port is " + port)
			}
			caller := n.Agent.As(key)
			caller.URL = "http://" + gateway
			return errors.Join(n.Agent.AllOn(n.token), caller.Do(http.MethodGet, "/v1/agent/service/web", nil, nil))
		})
	}

	key := publish(1)
	d := n.Agent.StartDaemon("-config", current+"/regkeep.hcl")
	inForce(1, key)

	inForce(2, publish(2))
	d.Signal(syscall.SIGHUP)
	d.WaitStatus("the new config is in force", func(s cluster.Status) bool { return s.Ready && !s.GC })
}
