package agent

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/agent/control"
	"regkeep/tokens/problem"
)

// fileOf returns the path and the content of a service's file in the agent's data directory.
func (r *rig) fileOf(id string) (string, []byte) {
	path := filepath.Join(r.mirror.Path, "services", fmt.Sprintf("%x", sha256.Sum256([]byte(id))))
	content, err := os.ReadFile(path)
	r.must(err)
	return path, content
}

// touched lets the daemon take in a change that did not go through the agent.
func (r *rig) touched() {
	r.wake.Notify()
	time.Sleep(time.Minute)
}

func TestAServiceWhoseFileIsOutOfReachKeepsItsTokenAndMovesWhenTheFileIsBack(t *testing.T) {
	for name, damage := range map[string]func(r *rig, path string) error{
		"cut short":  func(_ *rig, path string) error { return os.Truncate(path, 10) },
		"moved away": func(r *rig, path string) error { return os.Rename(path, r.path("elsewhere")) },
		"deleted":    func(_ *rig, path string) error { return os.Remove(path) },
		"overwritten with another service's": func(r *rig, path string) error {
			_, other := r.fileOf("other")
			return os.WriteFile(path, other, 0o600)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, fromVault, func(r *rig) {
				r.register("lease-1", "web")
				r.register("lease-1", "other")
				time.Sleep(time.Minute)
				path, content := r.fileOf("web")
				r.must(damage(r, path))
				r.touched()
				r.wantProblem(problem.DataDir)

				rotation := r.rotate(control.RotateOptions{RevokeNow: true})
				if rotation.Unseen != 1 || len(rotation.Kept) != 1 {
					t.Errorf("the rotation is %+v", rotation)
				}
				time.Sleep(time.Minute)
				r.wantOn("other", "lease-2")
				r.wantRevoked("lease-1", false)

				r.must(os.WriteFile(path, content, 0o600))
				r.touched()
				r.wantOn("web", "lease-2")
				r.wantRevoked("lease-1", true)
				r.wantWell()
			})
		})
	}
}

func TestACopyOfAServicesFileIsReportedAndNeverTakesItsPlace(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("lease-1", "web")
		path, content := r.fileOf("web")
		r.must(os.WriteFile(path+".bak", content, 0o600))
		r.touched()
		r.wantProblem(problem.DataDir)

		r.must(os.Remove(path + ".bak"))
		r.touched()
		r.wantWell()
		r.rotate(control.RotateOptions{RevokeNow: true})
		r.wantOn("web", "lease-2")
	})
}

func TestEntriesWhoseFolderIsGoneKeepTheirToken(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("lease-1", "web")
		time.Sleep(time.Minute)
		folders := []string{"services", "checks"}
		for _, folder := range folders {
			r.must(os.Rename(filepath.Join(r.mirror.Path, folder), r.path(folder)))
		}
		r.touched()
		if rotation := r.rotate(control.RotateOptions{RevokeNow: true}); len(rotation.Holding) != 1 {
			t.Errorf("the rotation is %+v", rotation)
		}
		time.Sleep(time.Minute)
		r.wantRevoked("lease-1", false)

		for _, folder := range folders {
			r.must(os.Rename(r.path(folder), filepath.Join(r.mirror.Path, folder)))
		}
		r.touched()
		r.wantOn("web", "lease-2")
		r.wantRevoked("lease-1", true)
	})
}

func TestAMoveDoesNotPutAServiceBackToAnOlderFile(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.put("lease-1", "/v1/agent/service/register", `{"Name":"web","Port":80}`)
		path, older := r.fileOf("web")
		const current = `{"Name":"web","Port":8080}`
		r.put("lease-1", "/v1/agent/service/register", current)
		r.must(os.WriteFile(path, older, 0o600))
		r.touched()

		rotation := r.rotate(control.RotateOptions{RevokeNow: true})
		if len(rotation.Stranded) != 1 || !strings.Contains(rotation.Stranded[0].Detail, "another address or port") {
			t.Errorf("the rotation is %+v", rotation)
		}
		if _, running := r.Do("owner", http.MethodGet, "/v1/agent/service/web", ""); !strings.Contains(running, "8080") {
			t.Errorf("the agent runs %s", running)
		}
		r.wantRevoked("lease-1", false)

		r.put("lease-2", "/v1/agent/service/register", current)
		time.Sleep(time.Minute)
		r.wantRevoked("lease-1", true)
		r.wantWell()
	})
}

// withOlderFile has web on the token lease-2 and on port 8080, with its file from before either.
func withOlderFile(t *testing.T, test func(*rig)) {
	t.Helper()
	withRig(t, fromVault, func(r *rig) {
		const definition = `{"Name":"web","Port":%d,"Check":{"TTL":"24h"}}`
		r.put("lease-1", "/v1/agent/service/register", fmt.Sprintf(definition, 80))
		path, older := r.fileOf("web")
		r.rotate(control.RotateOptions{RevokeNow: true})
		r.put("lease-2", "/v1/agent/service/register", fmt.Sprintf(definition, 8080))
		time.Sleep(time.Minute)
		r.must(os.WriteFile(path, older, 0o600))
		r.touched()
		r.wantProblem(problem.DataDir)
		test(r)
	})
}

func TestAnOlderFileDoesNotFreeTheTokenThatItsServiceIsOn(t *testing.T) {
	withOlderFile(t, func(r *rig) {
		r.rotate(control.RotateOptions{RevokeNow: true})
		time.Sleep(time.Minute)
		r.wantRevoked("lease-2", false)
	})
}

func TestAServiceIsRestoredAsItRanAndNotFromAnOlderFile(t *testing.T) {
	withOlderFile(t, func(r *rig) {
		r.must(r.Wipe())
		r.touched()
		if _, running := r.Do("owner", http.MethodGet, "/v1/agent/service/web", ""); !strings.Contains(running, "8080") {
			t.Errorf("the agent runs %s", running)
		}
	})
}

// deregisterAndRestoreFiles sends each request, and then puts the data directory's files back as from a backup.
func (r *rig) deregisterAndRestoreFiles(paths ...string) {
	time.Sleep(time.Minute)
	backup := os.DirFS(r.path("backup"))
	r.must(os.CopyFS(r.path("backup"), os.DirFS(r.mirror.Path)))
	for _, path := range paths {
		r.put("lease-1", path, "")
	}
	time.Sleep(time.Minute)
	files, err := fs.Glob(backup, "*/*")
	r.must(err)
	for _, file := range files {
		if content, err := fs.ReadFile(backup, file); err == nil {
			r.must(os.WriteFile(filepath.Join(r.mirror.Path, file), content, 0o600))
		}
	}
}

func TestOldFilesOfWhatWasDeregisteredAreReportedAndNeverRegistered(t *testing.T) {
	for name, c := range map[string]struct {
		kind, definition string
		count, files     int
	}{
		"a service":            {"service", `{"Name":%q,"Check":{"TTL":"24h"}}`, 1, 2},
		"many services":        {"service", `{"Name":%q,"Check":{"TTL":"24h"}}`, 70, 140},
		"a check of the node":  {"check", `{"Name":%q,"TTL":"24h"}`, 1, 1},
		"a check of a service": {"check", `{"Name":%q,"TTL":"24h","ServiceID":"stays"}`, 1, 1},
	} {
		t.Run(name, func(t *testing.T) {
			withRig(t, fromVault, func(r *rig) {
				r.register("lease-1", "stays")
				var deregistrations []string
				for i := range c.count {
					id := fmt.Sprint("gone-", i)
					r.put("lease-1", "/v1/agent/"+c.kind+"/register", fmt.Sprintf(c.definition, id))
					deregistrations = append(deregistrations, "/v1/agent/"+c.kind+"/deregister/"+id)
				}
				r.deregisterAndRestoreFiles(deregistrations...)
				r.touched()
				if problems := fmt.Sprint(r.daemon.Status().Problems); !strings.Contains(problems, fmt.Sprintf("(%d in all), which is not registered", c.files)) {
					t.Errorf("the problems are %s", problems)
				}
				wantOnlyTheOneThatStays := func() {
					t.Helper()
					if got := slices.Concat(r.EntriesOn("lease-1"), r.EntriesOn("lease-2")); len(got) != 2 || !slices.Contains(got, "service/stays") {
						t.Errorf("the agent holds %v", got)
					}
				}

				r.rotate(control.RotateOptions{})
				wantOnlyTheOneThatStays()
				r.must(r.Wipe())
				r.touched()
				wantOnlyTheOneThatStays()
				r.wantWell()
			})
		})
	}
}

func TestRemovingEachFileThatIsReportedFreesTheToken(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("lease-1", "gone")
		r.deregisterAndRestoreFiles("/v1/agent/service/deregister/gone")
		r.touched()
		r.rotate(control.RotateOptions{RevokeNow: true})
		for range 2 { // the service's file and its check's
			r.wantRevoked("lease-1", false)
			problems := r.daemon.Status().Problems
			if len(problems) != 1 {
				t.Fatalf("the problems are %v", problems)
			}
			path, _, _ := strings.Cut(problems[0].Message, " holds ")
			r.must(os.Remove(path))
			r.touched()
		}
		r.wantRevoked("lease-1", true)
		r.wantWell()
	})
}

func TestAMoveRightAfterAnOldFileIsBackDoesNotCarryIt(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.put("lease-1", "/v1/agent/service/register", `{"Name":"web","Checks":[{"TTL":"24h"},{"CheckID":"gone","TTL":"24h"}]}`)
		r.deregisterAndRestoreFiles("/v1/agent/check/deregister/gone")

		rotation := r.rotate(control.RotateOptions{})
		if len(rotation.Stranded) != 1 || !strings.Contains(rotation.Stranded[0].Detail, "check gone") {
			t.Errorf("the rotation is %+v", rotation)
		}
		r.touched()
		if got := r.EntriesOn("lease-2"); slices.Contains(got, "check/gone") || !slices.Contains(got, "service/web") {
			t.Errorf("the new token has %v", got)
		}
	})
}

// The rig's agent has no configuration that could be read, as under a container.
func TestOnlyARestartExplainsAMissingFile(t *testing.T) {
	withRig(t, fromVault, func(r *rig) {
		r.register("lease-1", "web")
		time.Sleep(time.Minute)
		path, _ := r.fileOf("web")
		r.must(os.Remove(path))
		r.touched()
		r.rotate(control.RotateOptions{RevokeNow: true})

		r.hidesName.Store(true) // so that the readings fail
		time.Sleep(2 * time.Minute)
		r.wantProblem(problem.Permission)
		r.hidesName.Store(false)
		r.touched()
		r.reload(fromVault + "consul_addr = \"same.test:8500\"\n")
		r.touched()
		r.wantProblem(problem.DataDir)
		r.wantRevoked("lease-1", false)

		r.agentDown.Store(true)
		r.touched()
		r.agentDown.Store(false)
		r.touched()
		r.wantWell()
	})
}
