package guard

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// pause lets an owner's request, which touches several files, finish.
	pause = 100 * time.Millisecond
	// spareRepairs bounds the repairs, beyond one for each file.
	spareRepairs = 8
)

var errDoubt = errors.New("the entry was left as it is, since the order of the writes is in doubt")

// write is one request of ours, with the events that it should cause.
type write struct {
	send    func(context.Context) error
	puts    []*registry.Entry
	removes func(datadir.Event) bool
	// keep says whether what the agent stored of a put becomes the wanted state,
	// if the owner did not touch that file.
	keep func(stored *registry.Entry) bool
}

// race is the state of one guarded write.
type race struct {
	*Guard
	tape     *datadir.Tape
	services []string // the service and its sidecar; none for a lone check
	keys     map[registry.Key]bool

	have registry.Set // the files as they are
	want registry.Set // the files as the owner left them
	// unread has the files whose last write by the owner could not be read, and
	// says whether one of ours came after it.
	unread map[registry.Key]bool
	// surplus counts each file's events that are not ours, less an echo for each of our writes.
	surplus map[registry.Key]int

	raced  bool  // a write of the owner's has been read
	active bool  // the owner may have written since the last pause
	swept  bool  // a removal of ours may have taken along a new file that was never read
	torn   error // why the tape no longer says what the owner wants
}

func newRace(g *Guard, u *registry.Unit) *race {
	r := &race{Guard: g, keys: map[registry.Key]bool{}, unread: map[registry.Key]bool{}, surplus: map[registry.Key]int{}}
	if u.Head.Kind == registry.KindService {
		r.services = []string{u.Head.ID, registry.SidecarID(u.Head.ID)}
	}
	for _, e := range u.Entries() {
		r.keys[e.Key] = true
	}
	return r
}

func (r *race) concerns(e *registry.Entry) bool {
	return r.keys[e.Key] || slices.Contains(r.services, e.Owner())
}

func (r *race) start(files registry.Set, tape *datadir.Tape) {
	r.tape, r.have, r.want = tape, files, maps.Clone(files)
	for key := range files {
		r.keys[key] = true
	}
}

// do sends one write and sorts the events since the last look.
func (r *race) do(ctx context.Context, w write) error {
	err := w.send(ctx)
	if errors.Is(err, consul.ErrDenied) || errors.Is(err, secret.ErrDead) || errors.Is(err, consul.ErrUnknownID) {
		w = write{} // turned away at the door, so no event is ours
	}
	r.look(w)
	return err
}

// look reads the tape. w is our write since the last look, if any.
func (r *race) look(w write) {
	events, err := r.tape.Next()
	if err != nil {
		r.torn = err
		return
	}
	for _, e := range events {
		if e.Entry != nil && r.concerns(e.Entry) {
			r.keys[e.Key] = true
		}
		r.swept = r.swept || w.removes != nil && e.Deleted && e.Key.ID == ""
	}
	events = slices.DeleteFunc(events, func(e datadir.Event) bool { return !r.keys[e.Key] })
	ours := strike(events, w)
	if inDoubt(events, ours) {
		r.raced, r.torn = true, errDoubt
		return
	}

	owners := map[registry.Key]bool{}
	for i, e := range events {
		if r.count(e, ours[i]); !ours[i] && r.echo(e) {
			continue
		}
		if !ours[i] {
			owners[e.Key], r.active = true, true
			apply(r.want, e)
			if delete(r.unread, e.Key); e.Unread() {
				r.unread[e.Key] = false
			} else {
				r.raced = true
			}
		} else if _, ok := r.unread[e.Key]; ok {
			r.unread[e.Key] = true
		}
		apply(r.have, e)
	}
	for i, e := range events {
		if ours[i] && !e.Deleted && !owners[e.Key] && w.keep(e.Entry) {
			r.want[e.Key] = e.Entry
		}
	}
}

func apply(set registry.Set, e datadir.Event) {
	if e.Deleted {
		delete(set, e.Key)
	} else if e.Entry != nil {
		set[e.Key] = e.Entry
	}
}

// settle repairs until the files are as the owner wants them.
func (r *race) settle(ctx context.Context) error {
	var failed error
	for repairs := 0; r.torn == nil; repairs++ {
		if r.active && (r.nextRepair() != nil || len(r.unreadOfOurs()) > 0) {
			r.active = false
			wait.Sleep(ctx, pause)
			if r.look(write{}); r.torn != nil {
				break
			}
		}
		repair := r.nextRepair()
		if repair == nil {
			for _, key := range r.unreadOfOurs() {
				delete(r.unread, key)
			}
			if r.swept || slices.Contains(slices.Collect(maps.Values(r.unread)), true) {
				return ErrLost
			}
			return nil
		}
		if repairs >= len(r.keys)+spareRepairs || ctx.Err() != nil {
			return errors.Join(ErrUnsettled, failed)
		}
		failed = r.do(ctx, *repair)
		if errors.Is(failed, secret.ErrDead) || errors.Is(failed, consul.ErrDenied) {
			// The owner's token no longer works; its content still has to stand.
			for _, e := range repair.puts {
				if wanted := r.want[e.Key]; wanted != nil {
					r.want[e.Key] = wanted.WithToken(r.Token)
				}
			}
		}
		r.active = r.active || failed != nil
	}
	return fmt.Errorf("%w: %w", ErrLost, r.torn)
}
