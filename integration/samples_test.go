package integration

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// Each testdata/consul-VERSION is what that Consul wrote to its data directory
// for the same registrations, all under sampleToken.
const sampleToken = "11111111-1111-4111-8111-111111111111"

var sampleExpiry = regexp.MustCompile(`"Expires":\d+`)

// loadSamples restarts the agent with a sample set in its data directory, and
// waits until the catalog has all of it.
func (n *node) loadSamples(version string) {
	n.t.Helper()
	n.Agent.Stop()
	// The check web-http has a reap clock, so it moves only while it passes. The other
	// checks are pointed at an address of this test's own, where nothing listens.
	web := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	n.t.Cleanup(web.Close)
	adapt := strings.NewReplacer(sampleToken, n.token.Secret, "http://127.0.0.1:1/health", web.URL+"/health", "127.0.0.1", n.ClaimHost())
	expiry := fmt.Sprintf(`"Expires":%d`, time.Now().Add(time.Hour).Unix())
	samples, files := os.DirFS(filepath.Join("testdata", "consul-"+version)), 0
	err := fs.WalkDir(samples, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := fs.ReadFile(samples, path)
		n.WriteFile(filepath.Join(n.Agent.DataDir, path), sampleExpiry.ReplaceAllString(adapt.Replace(string(text)), expiry))
		if !strings.HasPrefix(path, "checks/state/") {
			files++
		}
		return err
	})
	if err != nil {
		n.t.Fatal(err)
	}
	n.Agent.Start()
	n.Agent.WaitSynced()
	cluster.Eventually(n.t, "the catalog has every sample", func() error {
		catalog := n.Agent.Catalog()
		delete(catalog.Checks, "serfHealth")
		if rows := len(catalog.Services) + len(catalog.Checks); rows != files {
			return fmt.Errorf("it has %d rows for %d files: %v", rows, files, catalog)
		}
		return errors.Join(n.Agent.CheckIs("web-ttl", "passing"), n.Agent.CheckIs("web-http", "passing"))
	})
}

// sampleSnapshot leaves out what Consul itself changes in a loaded sample set.
func (n *node) sampleSnapshot(version string) snapshot {
	// Whether this alias has noticed its target's maintenance depends on the order of loading.
	s := takeSnapshot(n.Agent).without("check/service:api-1-sidecar-proxy:2 .Status")
	if version == "1.16.4" {
		// On loading a sidecar, Consul makes its default checks anew and deletes their
		// files, which the next registration writes again. Their rows are still compared.
		maps.DeleteFunc(s, func(path string, _ any) bool {
			return strings.HasPrefix(path, "file check/service:api-1-sidecar-proxy:")
		})
	}
	if version == n.Version.String() {
		return s
	}
	// A later Consul fills these in when it writes an entry anew.
	return s.without(" .Interval", " .Timeout", ".Check.Interval", ".Check.Timeout",
		".ChkType.FailuresBeforeWarning", ".LocallyRegisteredAsSidecar")
}

func TestSamplesReplayWithNoFieldLost(t *testing.T) {
	t.Parallel()
	versions := []string{"1.7.3"}
	if cluster.ConsulVersion(t).AtLeast("1.16") { // An older Consul cannot load the newer set.
		versions = append(versions, "1.16.4")
	}
	for _, version := range versions {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			n := startNode(t, cluster.Options{}, cluster.NodeChecksPolicy)
			n.loadSamples(version)
			before := n.sampleSnapshot(version)
			d := n.startDaemon()

			n.rotate()

			cluster.Holds(t, aWhile, "nothing has changed", func() error { return n.sampleSnapshot(version).sameAs(before) })
			d.WaitHealthy()
		})
	}
}
