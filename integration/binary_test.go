package integration

import (
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// One call of reflect's MethodByName, as text/template has, makes the linker keep every exported method.
// The daemon then needs megabytes more on each node. go build -ldflags=-dumpdep marks the caller with ReflectMethod.
func TestTheLinkerLeavesOutMethodsThatNothingCalls(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	binary := s.ReadFile(s.PlainRegkeep())
	const client = "github.com/hashicorp/vault/api.(*Client)."
	if !strings.Contains(binary, client) {
		t.Fatalf("the binary names no method of %s, so this test cannot tell", client)
	}
	if unused := client + "SSHHelperWithMountPoint"; strings.Contains(binary, unused) {
		t.Errorf("the binary has %s", unused)
	}
}
