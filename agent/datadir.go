package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"regkeep/registry/consul"
	"regkeep/registry/datadir"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// searchEvery is the least time between two searches for a data directory that cannot be read.
const searchEvery = time.Second

// dataDirectory is the Consul agent's data directory, as far as it has been found. That is the
// one in the settings or, if that is not the agent's, the one that the agent names.
type dataDirectory struct {
	current atomic.Pointer[datadir.Mirror]
	// trouble is why there is no mirror, or why it is not of the directory in the settings.
	trouble atomic.Pointer[problem.Problem]

	// The rest belongs to the loop.
	changed func()
	given   datadir.Dir // its Path is empty if the settings name none
	// doubted is set when the settings have changed, until the agent has been asked.
	doubted    bool
	nextSearch time.Time
	replaced   []*datadir.Mirror
}

// use takes up the settings. A mirror that still fits them stays until the agent has been asked.
func (d *dataDirectory) use(given datadir.Dir) {
	if given == d.given {
		return
	}
	d.given, d.doubted, d.nextSearch = given, true, time.Time{}
	d.setTrouble(nil)
	inUse := d.dir()
	if d.mirror() != nil && inUse == d.at(inUse.Path) {
		return
	}
	d.setMirror(nil)
	if path := cmp.Or(given.Path, inUse.Path); path != "" {
		d.doubted = given.Path == ""
		d.setTrouble(d.follow(path))
	}
}

// mirror returns nil while no directory is being read.
func (d *dataDirectory) mirror() *datadir.Mirror { return d.current.Load() }

func (d *dataDirectory) setMirror(next *datadir.Mirror) {
	if old := d.current.Swap(next); old != nil {
		d.replaced = append(d.replaced, old)
	}
}

func (d *dataDirectory) setTrouble(err error) {
	switch {
	case err == nil:
		d.trouble.Store(nil)
	case d.mirror() == nil:
		d.trouble.Store(new(problem.New(problem.DataDir,
			"%v; until regkeep can read it, only declared services move, and old leases are left to expire; "+
				"run regkeep on the agent's machine as its user, "+
				"with -consul-data-dir if it sees the directory at another path", err)))
	default:
		d.trouble.Store(new(problem.New(problem.DataDir, "%v", err)))
	}
}

var errNoDataDir = errors.New("the daemon cannot read Consul's data directory, " +
	"so it cannot see which token an entry is on; see regkeep status")

func (d *dataDirectory) read() (datadir.Contents, error) {
	if mirror := d.mirror(); mirror != nil {
		return mirror.Read()
	}
	return datadir.Contents{}, errNoDataDir
}

// dir has an empty Path while no directory is being read.
func (d *dataDirectory) dir() datadir.Dir {
	if mirror := d.mirror(); mirror != nil {
		return mirror.Dir
	}
	return d.at("")
}

func (d *dataDirectory) at(path string) datadir.Dir {
	dir := d.given
	dir.Path = path
	return dir
}

func (d *dataDirectory) follow(path string) error {
	mirror, err := d.at(path).Follow(d.changed)
	if err == nil {
		d.setMirror(mirror)
	}
	return err
}

// check asks the agent for its directory if none is being read, or if the one that is may be the wrong one.
func (d *dataDirectory) check(ctx context.Context, client *consul.Client, reader *secret.Token, suspected bool) {
	needed := suspected || d.doubted || d.mirror() == nil
	if !needed || reader == nil || time.Now().Before(d.nextSearch) {
		return
	}
	self, err := client.Self(ctx, *reader)
	if err != nil {
		return // the controller asks too, and reports it
	}
	d.setTrouble(d.choose(self))
	d.doubted, d.nextSearch = false, time.Now().Add(searchEvery)
}

// choose follows the first directory that is the agent's. It returns what the operator should mend.
func (d *dataDirectory) choose(self consul.Self) error {
	found, err := d.given.Find(self.NodeID, self.DataDir, func(dir datadir.Dir) error {
		if d.dir().Path == dir.Path {
			return nil
		}
		return d.follow(dir.Path)
	})
	if err != nil && found.Path != "" {
		return fmt.Errorf("-consul-data-dir: %w; regkeep reads %s, which the agent names, so remove the setting",
			err, found.Path)
	}
	return err
}

// closeReplaced is called once the controller has the current mirror.
func (d *dataDirectory) closeReplaced() {
	for _, mirror := range d.replaced {
		mirror.Close()
	}
	d.replaced = nil
}

func (d *dataDirectory) close() {
	d.setMirror(nil)
	d.closeReplaced()
}
