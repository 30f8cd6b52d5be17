// Package cluster runs real Consul, Vault and Nomad servers, and the built
// regkeep binary, for tests, benchmarks and the demo. It needs Linux.
//
// A [Sandbox] owns a directory, loopback addresses, child processes and the
// secrets made for them. A [Cluster] is a sandbox with Consul running in it;
// Vault, Nomad, proxies and regkeep are added as needed. Every server has a
// 127.x.y.z address to itself, so any number of clusters run side by side, and
// a stopped server gets its ports back.
//
// Methods report failure through the [TB] and return no errors, unless waiting
// for the error to pass is their purpose. Everything is torn down by the TB's
// cleanup, which prints the children's logs if the test failed. Children also
// die when the test binary is killed.
//
// The package imports nothing from regkeep, so it judges it as a user would.
package cluster

import (
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
)

// TB is the part of [testing.TB] that the harness needs. Fatalf must not return.
type TB interface {
	Helper()
	Cleanup(func())
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
}

// Sandbox holds what one test creates.
type Sandbox struct {
	// Dir is a private directory with a path short enough for unix sockets.
	Dir string

	t TB

	mu      sync.Mutex
	serial  int
	secrets map[string]string // secret to what it is
	logs    []string          // every child's log file
	outputs []string          // the files that regkeep printed to
}

// NewSandbox returns a sandbox with no servers in it.
func NewSandbox(t TB) *Sandbox {
	t.Helper()
	dir, err := os.MkdirTemp("", "rk")
	if err != nil {
		t.Fatalf("make a sandbox: %v", err)
	}
	s := &Sandbox{Dir: dir, t: t, secrets: map[string]string{}}
	t.Cleanup(s.close) // Registered first, so it runs after every child has ended.
	return s
}

func (s *Sandbox) close() {
	for _, path := range s.outputs {
		output := s.ReadFile(path)
		if strings.Contains(output, "DATA RACE") {
			s.t.Errorf("regkeep has a data race:\n%s", output)
		}
		s.ForbidSecrets(filepath.Base(path), output)
	}
	if s.t.Failed() {
		for _, path := range s.logs {
			s.t.Logf("end of %s:\n%s", filepath.Base(path), lastLines(s.ReadFile(path), 40))
		}
	}
	if err := os.RemoveAll(s.Dir); err != nil {
		s.t.Errorf("remove the sandbox: %v", err)
	}
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}

func (s *Sandbox) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("%v", err)
	}
}

// unique returns prefix with a number that this sandbox has not given out before.
func (s *Sandbox) unique(prefix string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.serial++
	return fmt.Sprintf("%s-%d", prefix, s.serial)
}

// Path returns a path inside the sandbox.
func (s *Sandbox) Path(elem ...string) string {
	return filepath.Join(s.Dir, filepath.Join(elem...))
}

// WriteFile replaces a file by rename, as Vault Agent does, and returns its
// path. A relative path is taken inside the sandbox.
func (s *Sandbox) WriteFile(path, content string) string {
	s.t.Helper()
	if !filepath.IsAbs(path) {
		path = s.Path(path)
	}
	staged := s.Path(s.unique("staged"))
	s.must(os.MkdirAll(filepath.Dir(path), 0o700))
	s.must(os.WriteFile(staged, []byte(content), 0o600))
	s.must(os.Rename(staged, path))
	return path
}

// ReadFile returns a file's content, or "" if there is no such file.
func (s *Sandbox) ReadFile(path string) string {
	s.t.Helper()
	content, err := os.ReadFile(path)
	if !os.IsNotExist(err) {
		s.must(err)
	}
	return string(content)
}

// Secret makes the test fail if regkeep ever prints value, and returns value.
// Tokens that the harness mints or reads are noted without being asked.
func (s *Sandbox) Secret(what, value string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, known := s.secrets[value]; !known && value != "" {
		s.secrets[value] = what
	}
	return value
}

// ForbidSecrets fails the test if text, which came from where, holds a secret.
func (s *Sandbox) ForbidSecrets(where, text string) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	for secret, what := range s.secrets {
		if strings.Contains(text, secret) {
			s.t.Errorf("%s reveals %s (%s)", where, what, secret)
		}
	}
}

// UUID returns a random UUID, the form of a Consul token.
func UUID() string {
	var b [16]byte
	_, _ = rand.Read(b[:]) // It never fails.
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}

// claimPort, like every fixed port here, is below the ephemeral range and is no
// product's default, so neither a client nor a developer's own server holds it.
const claimPort = "18000"

// ClaimHost returns a loopback address that nobody else uses until the test
// ends. The claim is a listener, so it holds across processes too.
func (s *Sandbox) ClaimHost() string {
	s.t.Helper()
	var err error
	for range 100 {
		var b [3]byte
		_, _ = rand.Read(b[:]) // It never fails.
		host := net.IPv4(127, 16+b[0]%224, b[1], 1+b[2]%254).String()
		var claim net.Listener
		claim, err = net.Listen("tcp", net.JoinHostPort(host, claimPort))
		if err == nil {
			s.t.Cleanup(func() { _ = claim.Close() })
			return host
		}
	}
	s.t.Fatalf("claim an address in 127.0.0.0/8: %v", err)
	return ""
}
