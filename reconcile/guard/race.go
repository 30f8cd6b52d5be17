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

var (
	errDoubt    = errors.New("the entry was left as it is, since the order of the writes is in doubt")
	errNoLender = errors.New("only the daemon does that")
)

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
	log      *datadir.EventLog
	services []string // the service and its sidecar; none for a lone check
	keys     map[registry.Key]bool

	have registry.Set // the files as they are
	want registry.Set // the files as the owner left them
	// unread has the files whose last write by the owner could not be read, and
	// says whether one of ours came after it.
	unread map[registry.Key]bool
	// surplus counts each file's events that are not ours, less one repeat by the agent for each of our writes.
	surplus map[registry.Key]int
	// lent has regkeep's tokens that Lend has returned.
	lent []secret.Token

	raced         bool  // a write of the owner's has been read
	ownerActive   bool  // the owner may have written since the last pause
	removedUnread bool  // a removal of ours may also have removed a new file that was never read
	logErr        error // why the log no longer shows what the owner wants
	notLent       error // why a write of the owner's was given up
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

func (r *race) ownerWrote() bool { return r.raced || len(r.unread) > 0 }

// readAfter reads the events after a write that ended with err.
func (r *race) readAfter(w write, err error) {
	if errors.Is(err, consul.ErrDenied) || errors.Is(err, secret.ErrDead) || errors.Is(err, consul.ErrUnknownID) {
		w = write{} // the agent refused it before it wrote anything, so no event is ours
	}
	r.readEvents(w)
}

// readEvents updates have and want from the log. w is our write since the last call, if any.
func (r *race) readEvents(w write) {
	events, err := r.log.Next()
	if err != nil {
		r.logErr = err
		return
	}
	for _, e := range events {
		if e.Entry != nil && r.concerns(e.Entry) {
			r.keys[e.Key] = true
		}
		r.removedUnread = r.removedUnread || w.removes != nil && e.Deleted && e.Key.ID == ""
	}
	events = slices.DeleteFunc(events, func(e datadir.Event) bool { return !r.keys[e.Key] })
	ours := markOwnEvents(events, w)
	if inDoubt(events, ours) {
		r.raced, r.logErr = true, errDoubt
		return
	}

	owners := map[registry.Key]bool{}
	for i, e := range events {
		r.countSurplus(e, ours[i])
		if !ours[i] && r.isAgentRepeat(e) {
			continue
		}
		if !ours[i] {
			owners[e.Key], r.ownerActive = true, true
			apply(r.want, e)
			delete(r.unread, e.Key)
			if e.Unread() {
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

// lend is for puts that the agent has refused under their owner's token. Each is wanted under
// one of regkeep's from now on, or if none may be lent, left as it is.
func (r *race) lend(puts []*registry.Entry) {
	i := slices.IndexFunc(puts, func(e *registry.Entry) bool { return e.Token != r.Token && !slices.Contains(r.lent, e.Token) })
	for _, e := range puts {
		wanted := r.want[e.Key]
		if i < 0 || wanted == nil || e.Token != puts[i].Token { // a sidecar's own token may still work
			continue
		}
		token, refusal := secret.Token{}, errNoLender
		if r.Lend != nil {
			token, refusal = r.Lend(wanted, r.want[registry.ServiceKey(wanted.ServiceID)])
		}
		if refusal == nil {
			r.want[e.Key], r.lent = wanted.WithToken(token), append(r.lent, token)
			continue
		}
		r.notLent = fmt.Errorf("%w; the agent refuses its token, and regkeep lends none: %w", ErrUnsettled, refusal)
		delete(r.want, e.Key)
		if have := r.have[e.Key]; have != nil {
			r.want[e.Key] = have
		}
	}
}

// settle repairs until the files are as the owner wants them.
func (r *race) settle(ctx context.Context) error {
	var failed error
	for repairs := 0; r.logErr == nil; repairs++ {
		if r.ownerActive && (r.nextRepair() != nil || len(r.unreadOfOurs()) > 0) {
			r.ownerActive = false
			wait.Sleep(ctx, pause)
			r.readEvents(write{})
			if r.logErr != nil {
				break
			}
		}
		repair := r.nextRepair()
		if repair == nil {
			for _, key := range r.unreadOfOurs() {
				delete(r.unread, key)
			}
			if r.removedUnread || slices.Contains(slices.Collect(maps.Values(r.unread)), true) {
				return ErrLost
			}
			return r.notLent
		}
		if repairs >= len(r.keys)+spareRepairs || ctx.Err() != nil {
			if failed != nil && !r.raced && len(r.unread) == 0 {
				return failed // no owner wrote: what failed is the second half of a Flash
			}
			return errors.Join(ErrUnsettled, failed)
		}
		failed = repair.send(ctx)
		r.readAfter(*repair, failed)
		if errors.Is(failed, secret.ErrDead) || errors.Is(failed, consul.ErrDenied) {
			r.lend(repair.puts)
		}
		r.ownerActive = r.ownerActive || failed != nil
	}
	return fmt.Errorf("%w: %w", ErrLost, r.logErr)
}
