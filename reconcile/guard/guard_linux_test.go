package guard

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
)

// blindAgent stands in for an agent whose writes come too fast to be read. Its
// temporary files are where nobody pins them, and it holds the mirror up.
type blindAgent struct {
	Agent
	t          *testing.T
	dir        string
	mirrorGate sync.Mutex
	mirrorHeld chan struct{}
	// afterReplay is what the owner does right after the guard's registration.
	afterReplay func()
}

func (a *blindAgent) must(err error) {
	a.t.Helper()
	if err != nil {
		a.t.Fatal(err)
	}
}

func (a *blindAgent) file() string { return filepath.Join(a.dir, "services", "web") }

func (a *blindAgent) put(token string) {
	staged := filepath.Join(a.dir, "staged")
	a.must(os.WriteFile(staged, []byte(`{"Token":"`+token+`","Service":{"ID":"web","Service":"web"}}`), 0o600))
	a.must(os.Rename(staged, a.file()))
}

// mirrorChanged runs inside the mirror, which reads nothing until it returns.
func (a *blindAgent) mirrorChanged() {
	if !a.mirrorGate.TryLock() {
		a.mirrorHeld <- struct{}{}
		a.mirrorGate.Lock()
	}
	a.mirrorGate.Unlock()
}

func (a *blindAgent) Register(_ context.Context, token secret.Token, _ registry.Kind, _ json.RawMessage) error {
	a.mirrorGate.Lock()
	defer a.mirrorGate.Unlock()
	a.must(os.WriteFile(filepath.Join(a.dir, "knock"), nil, 0o600))
	<-a.mirrorHeld
	a.put(token.Reveal())
	a.afterReplay()
	return nil
}

func (a *blindAgent) Deregister(context.Context, secret.Token, registry.Key) error {
	return os.Remove(a.file())
}

// The files cannot tell this from an owner that registers and then deregisters
// just before the replay, whose service the guard would have to remove.
func TestOwnersRegistrationIsNotTakenForAnUnreadReplay(t *testing.T) {
	a := &blindAgent{t: t, dir: t.TempDir(), mirrorHeld: make(chan struct{})}
	a.must(os.Mkdir(filepath.Dir(a.file()), 0o700))
	a.put("old")
	a.afterReplay = func() {
		a.must(os.Remove(a.file()))
		a.put("ours")
	}
	mirror, err := datadir.Dir{Path: a.dir}.Follow(a.mirrorChanged)
	a.must(err)
	defer mirror.Close()
	files, err := mirror.Read()
	a.must(err)
	unit := files.Entries.Units(true)[0]

	g := &Guard{Agent: a, Mirror: mirror, Token: secret.New("ours")}
	if _, err := g.Replay(t.Context(), unit, unit); !errors.Is(err, ErrLost) {
		t.Errorf("the doubt was not reported: %v", err)
	}
	if _, err := os.Stat(a.file()); err != nil {
		t.Errorf("the owner's service was removed: %v", err)
	}
}
