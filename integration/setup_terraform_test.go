//go:build terraform

package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// openTofu runs the real program, with the real providers, and knows of no registry.
type openTofu struct {
	s       *twoNodes
	program string
	env     []string
}

func findOpenTofu(t *testing.T) (program string, providers []string) {
	prefix := os.Getenv("TOFU_PREFIX")
	program = filepath.Join(prefix, "bin", "tofu")
	providers, _ = filepath.Glob(filepath.Join(prefix, "plugins", "*", "hashicorp", "*", "*", "*"))
	if _, err := os.Stat(program); err != nil || prefix == "" || len(providers) < 2 {
		t.Fatalf("TOFU_PREFIX=%q lacks OpenTofu or its providers; run make test-terraform, which installs them", prefix)
	}
	return program, providers
}

func newOpenTofu(t *testing.T) *openTofu {
	program, providers := findOpenTofu(t)
	s := startTwoNodes(t)
	// conda-forge files the providers under Terraform's registry, and OpenTofu looks under its own.
	for _, provider := range providers {
		_, below, _ := strings.Cut(provider, "/hashicorp/")
		link := s.Path("mirror", "registry.opentofu.org", "hashicorp", below)
		if err := os.MkdirAll(filepath.Dir(link), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.Symlink(provider, link); err != nil {
			t.Fatal(err)
		}
	}
	// With a mirror and no block "direct", it installs from nowhere else. The harness sets CHECKPOINT_DISABLE.
	const onlyMirror = "provider_installation {\nfilesystem_mirror { path = %q }\n}"
	settings := s.WriteFile("tofurc", fmt.Sprintf(onlyMirror, s.Path("mirror")))
	return &openTofu{s, program, append(s.adminEnv(), "TF_CLI_CONFIG_FILE="+settings, "TF_INPUT=0")}
}

func (o *openTofu) run(t *testing.T, p fleetPlan, args ...string) {
	t.Helper()
	env := append(slices.Clone(o.env), "TF_VAR_kubernetes_reviewer_jwt="+o.s.ReadFile(o.s.Path("reviewer.jwt")))
	args = slices.Concat([]string{"-chdir=" + o.s.Path(p.name, "terraform")}, args, []string{"-no-color"})
	if result := o.s.StartBinary(o.program, env, args...).Result(); result.Code != 0 {
		t.Fatalf("tofu %q: %s", args, result)
	}
}

// apply has OpenTofu make a plan's objects, and setup add the nodes' credentials.
func (o *openTofu) apply(t *testing.T, p fleetPlan) {
	t.Helper()
	s := o.s
	printed := s.setUp(p, "-format", "terraform") // the harness searches it for secrets
	if printed.Code != 0 {
		t.Fatal(printed)
	}
	s.WriteFile(p.name+"/terraform/main.tf", printed.Stdout)
	o.run(t, p, "init")
	o.run(t, p, "fmt", "-check")
	o.run(t, p, "apply", "-auto-approve")

	wantPlanned(t, s.setUp(p, "-json"))
	wantPlanned(t, s.setUp(p, "-json", "-out", s.Path(p.name, "out")), "secret-id", "folder")
	s.apply(t, p)
	if again := s.setUp(p, "-format", "terraform"); again.Stdout != printed.Stdout {
		t.Errorf("it printed:\n%s\nand then: %s", printed.Stdout, again)
	}
	o.run(t, p, "plan", "-detailed-exitcode")
}

// wantPlanned fails if a plan has a change of another kind than those given.
func wantPlanned(t *testing.T, result cluster.Result, kinds ...string) {
	t.Helper()
	var plan struct {
		Changes []struct{ Action, Kind, Name string }
	}
	if err := json.Unmarshal([]byte(result.Stdout), &plan); err != nil {
		t.Fatal(result)
	}
	for _, change := range plan.Changes {
		if !slices.Contains(kinds, change.Kind) {
			t.Errorf("after OpenTofu, setup plans %+v", change)
		}
	}
}

func TestTerraformMakesWhatSetupWould(t *testing.T) {
	tofu := newOpenTofu(t)
	s := tofu.s
	guide := s.guidePlan()
	tofu.apply(t, guide)
	s.diagnose(t, guide).wantJustEnoughRights(t)
	s.wantConfined(t)

	previous := guide
	for _, p := range s.loginPlans() {
		t.Log("the login", p.name)
		tofu.run(t, previous, "destroy", "-auto-approve") // it is for the same nodes
		previous = p
		tofu.apply(t, p)
		s.wantOwnLoginOnly(t, p)
	}
}
