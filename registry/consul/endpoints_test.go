package consul

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"regkeep/tokens/secret"
)

func readText(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// requestedPaths finds the paths in this package's source, and those of its calls of Consul's library.
func requestedPaths(t *testing.T) map[string]bool {
	ofLibrary := map[string]string{
		"ACL().TokenReadSelf": "/v1/acl/token/self", "ACL().Login": "/v1/acl/login", "Session().Create": "/v1/session/create",
		"Catalog().Nodes": "/v1/catalog/nodes", "Catalog().Deregister": "/v1/catalog/deregister",
	}
	literal := regexp.MustCompile(`"(/v1/[a-z][a-z/-]*)(?:" ?\+ ?string\((?:key\.K|k)ind\) ?\+ ?"([a-z/]+))?`)
	libraryCall := regexp.MustCompile(`\.api\.(\w+\(\)\.\w+)`)
	files, _ := filepath.Glob("*.go") // the pattern is valid
	paths := map[string]bool{}
	for _, file := range files {
		if file == "endpoints.go" || strings.HasSuffix(file, "_test.go") {
			continue
		}
		source := readText(t, file)
		for _, match := range literal.FindAllStringSubmatch(source, -1) {
			if match[2] == "" {
				paths[match[1]] = true
			} else {
				paths[match[1]+"service"+match[2]], paths[match[1]+"check"+match[2]] = true, true
			}
		}
		for _, match := range libraryCall.FindAllStringSubmatch(source, -1) {
			if ofLibrary[match[1]] == "" {
				t.Fatalf("%s calls %s, whose path this test does not know", file, match[1])
			}
			paths[ofLibrary[match[1]]] = true
		}
	}
	return paths
}

func TestTheManualListsEveryEndpointThatTheCodeRequests(t *testing.T) {
	manual := readText(t, "../../docs/permissions.md")
	var listed []string
	for use, paths := range Endpoints() {
		listed = append(listed, paths...)
		if row := fmt.Sprintf("| %s | `%s` |\n", use, strings.Join(paths, "`, `")); !strings.Contains(manual, row) {
			t.Errorf("docs/permissions.md lacks the row\n%s", row)
		}
	}
	slices.Sort(listed)
	listed = slices.Compact(listed)
	if requested := slices.Sorted(maps.Keys(requestedPaths(t))); !slices.Equal(listed, requested) {
		t.Errorf("Endpoints lists\n%q\nand the code requests\n%q", listed, requested)
	}
}

func TestABlockedEndpointIsNeitherADenialNorAnAgentThatIsDown(t *testing.T) {
	client, _ := faulty(t, false, func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, blockedAnswer, http.StatusForbidden)
	})
	err := client.Verify(t.Context(), secret.New("token"))
	mistaken := errors.Is(err, ErrDenied) || errors.Is(err, secret.ErrNoAnswer) || errors.Is(err, secret.ErrDead)
	if mistaken || !errors.Is(err, ErrBlocked) || !strings.Contains(err.Error(), "/v1/acl/token/self") {
		t.Errorf("got %v", err)
	}
}

func TestOnlyABlockOfWhatIsUsedIsReported(t *testing.T) {
	self := Self{BlockedEndpoints: []string{"/v1/kv", "/v1/acl/replication"}}
	if err := self.CheckEndpoints(ForLogins, ForSlots); err != nil {
		t.Errorf("without a fleet, in the primary: %v", err)
	}
	if err := self.CheckEndpoints(ForFleet); !errors.Is(err, ErrBlocked) {
		t.Errorf("with a fleet: %v", err)
	}
	self.Secondary = true
	if err := self.CheckEndpoints(); !errors.Is(err, ErrBlocked) {
		t.Errorf("in a secondary: %v", err)
	}
}
