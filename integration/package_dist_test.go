//go:build dist

package integration

import (
	"debug/elf"
	"debug/macho"
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// distFile returns the one file that `make dist` has left under a pattern.
func distFile(t *testing.T, pattern string) string {
	t.Helper()
	files, err := filepath.Glob(filepath.Join(checkout(t), "dist", pattern))
	if err != nil || len(files) != 1 {
		t.Fatalf("dist/%s is %v (%v); run these tests with make test-dist", pattern, files, err)
	}
	return files[0]
}

// filesUnder lists all but the directories, relative to root and sorted.
func filesUnder(t *testing.T, root string) (files []string) {
	t.Helper()
	err := fs.WalkDir(os.DirFS(root), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, path)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return files
}

func wantInstalled(t *testing.T, root, binary string, want ...string) {
	t.Helper()
	if got := filesUnder(t, root); !slices.Equal(got, want) {
		t.Fatalf("installed %q, want %q", got, want)
	}
	for _, file := range want {
		path := filepath.Join(root, file)
		if info, err := os.Stat(path); err != nil || info.Size() == 0 || info.Mode().Perm()&0o066 != 0o044 {
			t.Errorf("%s is empty, or others cannot read it or can write it: %v, %v", file, info, err)
		}
		if strings.HasSuffix(file, ".service") {
			if unit, _ := os.ReadFile(path); !strings.Contains(string(unit), "\nExecStart="+binary+" ") {
				t.Errorf("the unit does not start %s:\n%s", binary, unit)
			}
		}
	}
}

// doMainJob has the binary move entries and remove an orphan, with a sandbox as its working directory.
// It starts on the state that the latest release left.
func doMainJob(t *testing.T, binary, version string) {
	t.Helper()
	n := newOrphanNode(t, 1)
	var build struct{ Version string }
	if result := n.StartBinary(binary, nil, "version", "-json").Result(); json.Unmarshal([]byte(result.Stdout), &build) != nil || build.Version != version {
		t.Errorf("want version %s, got %s", version, result)
	}
	n.Agent.RegisterPassing(n.token, "web-1", "web-2")
	d := n.Agent.NewDaemon(n.flags("-grace", "100ms")...)
	d.Binary = n.ReleasedRegkeep()
	d.Start()
	d.WaitReady()
	n.rotate()
	d.Stop()
	// Only that state says that the entries are regkeep's.
	n.Revoke(n.replaceToken())

	d.Binary = binary
	d.Start()
	n.Agent.WaitAllOn(n.token)
	n.rotate()
	n.Agent.SetCheck("web-1-ttl", "critical")
	n.Agent.WaitCheck("web-1-ttl", "critical")
	n.plantOrphan("orphan")
	n.Agent.WaitServices("web-1", "web-2")
	d.WaitHealthy()
	d.Stop()
}

func TestDistDebDoesTheMainJob(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	deb := distFile(t, "*_"+runtime.GOARCH+".deb")
	output(t, s.Dir, "dpkg-deb", "-x", deb, "root")
	output(t, s.Dir, "dpkg-deb", "-e", deb, "control")

	wantInstalled(t, s.Path("root"), "/usr/bin/regkeep",
		"usr/bin/regkeep",
		"usr/lib/systemd/system/regkeep-consul-start.service",
		"usr/lib/systemd/system/regkeep.service", "usr/lib/systemd/system/regkeep.socket",
		"usr/share/bash-completion/completions/regkeep", "usr/share/doc/regkeep/copyright",
		"usr/share/fish/vendor_completions.d/regkeep.fish", "usr/share/man/man8/regkeep.8.gz",
		"usr/share/regkeep/regkeep.hcl", "usr/share/zsh/vendor-completions/_regkeep")
	if kept := strings.TrimSpace(s.ReadFile(s.Path("control", "conffiles"))); kept != "" {
		t.Errorf("an upgrade may stop to ask about %q", kept)
	}
	if unit := s.ReadFile(s.Path("root/usr/lib/systemd/system/regkeep.service")); !strings.Contains(unit, "-config /etc/regkeep/regkeep.hcl") {
		t.Errorf("the unit does not read the package's config:\n%s", unit)
	}
	version := strings.Split(filepath.Base(distFile(t, "*_linux_amd64")), "_")[1]
	doMainJob(t, s.Path("root/usr/bin/regkeep"), version)
}

// The clone has what is committed, not what is in the working tree.
func TestDistInstallFromACloneDoesTheMainJob(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	clone, destdir := s.Path("clone"), "DESTDIR="+s.Path("staged root")
	output(t, s.Dir, "git", "clone", "-q", "file://"+checkout(t), clone)
	output(t, clone, "git", "-c", "tag.gpgSign=false", "tag", "v99.1.0")
	output(t, clone, "make", "install", "PREFIX=/opt/rk", destdir)
	version := strings.TrimPrefix(output(t, clone, "git", "describe", "--tags", "--match", "v[0-9]*"), "v")
	if err := os.Rename(clone, s.Path("moved")); err != nil {
		t.Fatal(err)
	}

	root := s.Path("staged root", "opt", "rk")
	wantInstalled(t, root, "/opt/rk/bin/regkeep",
		"bin/regkeep", "lib/systemd/system/regkeep-consul-start.service",
		"lib/systemd/system/regkeep.service", "lib/systemd/system/regkeep.socket",
		"share/bash-completion/completions/regkeep", "share/fish/vendor_completions.d/regkeep.fish",
		"share/man/man8/regkeep.8", "share/zsh/site-functions/_regkeep")
	doMainJob(t, filepath.Join(root, "bin", "regkeep"), version)

	output(t, s.Path("moved"), "make", "uninstall", "PREFIX=/opt/rk", destdir)
	if left := filesUnder(t, s.Path("staged root")); len(left) > 0 {
		t.Errorf("make uninstall left %q", left)
	}
}

func TestDistFilesAreWhatTheirNamesSay(t *testing.T) {
	t.Parallel()
	checked := output(t, filepath.Dir(distFile(t, "SHA256SUMS")), "sha256sum", "-c", "SHA256SUMS")
	for _, pattern := range []string{"*_linux_amd64", "*_linux_arm64", "*_darwin_arm64", "*_amd64.deb", "*_arm64.deb", "*.x86_64.rpm", "*.aarch64.rpm"} {
		if name := filepath.Base(distFile(t, pattern)); !strings.Contains(checked, name+": ") {
			t.Errorf("%s has no checksum", name)
		}
	}

	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		dir := t.TempDir()
		output(t, dir, "dpkg-deb", "-x", distFile(t, "*_"+arch+".deb"), ".")
		for _, path := range []string{distFile(t, "*_linux_"+arch), filepath.Join(dir, "usr/bin/regkeep")} {
			binary, err := elf.Open(path)
			if err != nil {
				t.Fatal(err)
			}
			dynamic := slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
			if binary.Machine != machine || dynamic {
				t.Errorf("%s is for %s (dynamic: %t), want a static one for %s", path, binary.Machine, dynamic, arch)
			}
			binary.Close()
		}
	}
	binary, err := macho.Open(distFile(t, "*_darwin_arm64"))
	if err != nil {
		t.Fatal(err)
	}
	defer binary.Close()
	if binary.Cpu != macho.CpuArm64 {
		t.Errorf("the macOS binary is for %s", binary.Cpu)
	}
}
