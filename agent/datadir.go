package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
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
// Only the loop changes it.
type dataDirectory struct {
	changed func()
	// doubted is set when the settings have changed, until the agent has been asked.
	doubted    bool
	nextSearch time.Time
	replaced   []*datadir.Mirror

	mu      sync.Mutex
	given   datadir.Dir // its Path is empty if the settings name none
	current *datadir.Mirror
	// trouble is why there is no mirror, or why it is not of the directory in the settings.
	trouble error
}

// use takes up the settings. A mirror that still fits them stays until the agent has been asked.
func (d *dataDirectory) use(given datadir.Dir) {
	if given == d.given {
		return
	}
	d.mu.Lock()
	d.given, d.trouble = given, nil
	d.mu.Unlock()
	d.doubted, d.nextSearch = true, time.Time{}
	path := given.Path
	if mirror := d.mirror(); mirror != nil && mirror.Dir == d.at(mirror.Path) {
		return
	} else if mirror != nil {
		path = cmp.Or(path, mirror.Path)
	}
	d.setMirror(nil)
	if path != "" {
		d.doubted = given.Path == ""
		d.setTrouble(d.follow(path))
	}
}

// mirror returns nil while no directory is being read.
func (d *dataDirectory) mirror() *datadir.Mirror {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.current
}

func (d *dataDirectory) setMirror(next *datadir.Mirror) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.current != nil {
		d.replaced = append(d.replaced, d.current)
	}
	d.current = next
}

func (d *dataDirectory) setTrouble(trouble error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.trouble = trouble
}

var errNoDataDir = errors.New("the daemon cannot read Consul's data directory, so it cannot see which token an entry is on; " +
	"see regkeep status")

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
	d.mu.Lock()
	defer d.mu.Unlock()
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
	var wrongSetting error
	if d.given.Path != "" {
		wrongSetting = d.followIfAgents(d.given.Path, self)
		if wrongSetting == nil {
			return nil
		}
	}
	if self.DataDir == "" {
		return cmp.Or(wrongSetting, errors.New("the Consul agent has no data directory, as with -dev"))
	}
	if err := d.followIfAgents(self.DataDir, self); err != nil {
		return cmp.Or(wrongSetting, fmt.Errorf("the Consul agent's data directory cannot be read: %w", err))
	}
	if wrongSetting != nil {
		return fmt.Errorf("-consul-data-dir: %w; regkeep reads %s, which the agent names, so remove the setting", wrongSetting, self.DataDir)
	}
	return nil
}

func (d *dataDirectory) followIfAgents(path string, self consul.Self) error {
	if err := d.at(path).BelongsTo(self.NodeID, self.DataDir); err != nil {
		return err
	}
	if d.dir().Path == path {
		return nil
	}
	return d.follow(path)
}

func (d *dataDirectory) problems() []problem.Problem {
	blind := d.mirror() == nil
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.trouble == nil:
		return nil
	case blind:
		return []problem.Problem{{Code: problem.DataDir, Message: fmt.Sprintf(
			"%v; until regkeep can read it, only declared services move, and old leases are left to expire; "+
				"run regkeep on the agent's machine as its user, with -consul-data-dir if it sees the directory at another path", d.trouble)}}
	}
	return []problem.Problem{{Code: problem.DataDir, Message: d.trouble.Error()}}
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
