package agent

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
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
