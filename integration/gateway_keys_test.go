package integration

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

func TestAWithdrawnGatewayKeyStopsWorking(t *testing.T) {
	t.Parallel()
	n := startNode(t, cluster.Options{}, gatewayPolicy)
	g := newGate(t, n.Sandbox)
	newKey := func() string { return n.Secret("a gateway key", cluster.UUID()) }
	emptied, deleted, kept, rule := newKey(), newKey(), newKey(), strings.Repeat("#", 20)
	block := func(name, key string) string {
		return fmt.Sprintf("token %q {\ntoken_file = %q\ngateway_key_file = %q\n}\n",
			name, n.WriteFile(name+".token", n.Mint(n.policy).Secret), n.WriteFile(name+".key", key))
	}
	config := n.WriteFile("regkeep.hcl", block("emptied", emptied)+block("deleted", deleted))
	n.WriteFile(g.keyFile, rule+"\n"+g.key+"\n")
	d := n.startDaemon(append(g.flags(), "-config", config)...)
	want := func(status int, what, key string) {
		t.Helper()
		if reply := g.askAt(g.address, key, http.MethodPut, "/v1/kv/b", "1"); reply.status != status {
			t.Errorf("%s got %v", what, reply)
		}
	}
	want(http.StatusOK, "a block's key", emptied)
	want(http.StatusOK, "another block's key", deleted)
	want(http.StatusForbidden, "a line of #", rule)
	g.must(http.MethodPut, "/v1/kv/a", "1")
	watchers := g.watchKey("a", 1)

	n.WriteFile(g.keyFile, "# The old key has leaked.\r\n#"+g.key+"\r\n\r\n"+kept+" # for Nomad\r\n")
	n.WriteFile("emptied.key", "")
	if err := os.Remove(n.Path("deleted.key")); err != nil {
		t.Fatal(err)
	}

	want(http.StatusOK, "the key between comments", kept)
	want(http.StatusForbidden, "the key that is commented out", g.key)
	want(http.StatusForbidden, "the comment", "#"+g.key)
	want(http.StatusForbidden, "the key of the emptied file", emptied)
	want(http.StatusForbidden, "the key of the deleted file", deleted)
	want(http.StatusOK, "a token of its own", n.token.Secret)
	n.Server().Put("/v1/kv/a", "news")
	if reply := watchers()[0]; reply.status != http.StatusForbidden {
		t.Errorf("the withdrawn key's blocking query got %v", reply)
	}
	d.WaitProblem("gateway-key")
	if keys, valid := g.metric("keys"), g.metric("key_file_valid"); keys != 1 || valid != 0 {
		t.Errorf("the metrics have %d keys, and key_file_valid %d", keys, valid)
	}

	n.WriteFile("emptied.key", newKey())
	n.WriteFile("deleted.key", newKey())
	waitSays(d, "gateway-key", "give the callers a key that is in the file")

	n.WriteFile(g.keyFile, g.key)
	n.WriteFile("emptied.key", emptied)
	n.WriteFile("deleted.key", deleted)
	d.WaitHealthy()
}
