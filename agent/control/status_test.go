package control

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"time"

	"regkeep/registry/intent"
)

func TestTheHistoryOfADaemonThatIsStartingComesFromItsSocket(t *testing.T) {
	dir := t.TempDir()
	log, err := intent.Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	if err := errors.Join(log.Bind("node@dc1"), log.Flush()); err != nil { // which makes the file
		t.Fatal(err)
	}
	socket := NewSocket(dir, &http.Server{Handler: answer(func(context.Context, int) ([]intent.Event, error) {
		return []intent.Event{{Action: "move"}}, nil
	})})
	listening := make(chan error)
	time.AfterFunc(200*time.Millisecond, func() { listening <- socket.Mend() })

	events, err := Client{StateDir: dir}.History(t.Context(), 1)

	if err := <-listening; err != nil {
		t.Fatal(err)
	}
	socket.Close()
	if err != nil || len(events) != 1 {
		t.Errorf("got %v and %v", events, err)
	}
}
