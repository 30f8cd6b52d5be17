package intentlog

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"regkeep/reconcile/internal/node"
	"regkeep/registry"
	"regkeep/registry/datadir"
	"regkeep/registry/intent"
)

func TestAFolderThatGoesDuringAReadingIsFoundLostAtTheNext(t *testing.T) {
	dir := datadir.Dir{Path: t.TempDir()}
	services := filepath.Join(dir.Path, "services")
	if err := errors.Join(os.Mkdir(filepath.Join(dir.Path, "serf"), 0o700), os.Mkdir(services, 0o700),
		os.WriteFile(filepath.Join(services, "web"), []byte(`{"Service":{"ID":"web","Service":"web"}}`), 0o600)); err != nil {
		t.Fatal(err)
	}
	read := func() *node.Observation {
		contents, err := dir.Read()
		if err != nil {
			t.Fatal(err)
		}
		agent := registry.NewView([]*registry.Service{{ID: "web", Name: "web"}}, nil)
		return &node.Observation{Now: time.Now(), Local: &node.Local{Agent: agent, Files: contents.Entries}}
	}
	s := NewSyncer(History{Log: intent.InMemory(), Logger: hclog.NewNullLogger()})
	s.Use(dir)
	s.Whole(read(), nil)

	begun := read()
	if err := os.RemoveAll(services); err != nil {
		t.Fatal(err)
	}
	s.Whole(begun, nil)
	s.Whole(read(), nil)

	if record, _ := s.Log.Entries.Get(registry.ServiceKey("web")); record.Lost.IsZero() {
		t.Error("the service is not marked as lost, and would not be restored")
	}
}
