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
type dataDirectory struct {
	given   datadir.Dir // its Path is empty if the settings name none
	changed func()
	// nextSearch belongs to the loop.
	nextSearch time.Time

	mu sync.Mutex
	// mirrors has the one in use last. The others stay open, since a request may still hold one.
	mirrors []*datadir.Mirror
	// trouble is why there is no mirror, or why it is not of the directory in the settings.
	trouble error
}

// openDataDirectory follows the directory in the settings, if that exists yet.
func openDataDirectory(given datadir.Dir, changed func()) *dataDirectory {
	d := &dataDirectory{given: given, changed: changed}
	if given.Path != "" {
		d.trouble = d.follow(given.Path)
	}
	return d
}

// mirror returns nil while no directory is being read.
func (d *dataDirectory) mirror() *datadir.Mirror {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.mirrors) == 0 {
		return nil
	}
	return d.mirrors[len(d.mirrors)-1]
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
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.mirrors = append(d.mirrors, mirror)
	return nil
}

// search asks the agent for its directory, and reports whether there is a new mirror.
func (d *dataDirectory) search(ctx context.Context, client *consul.Client, reader *secret.Token) bool {
	if reader == nil || time.Now().Before(d.nextSearch) {
		return false
	}
	self, err := client.Self(ctx, *reader)
	if err != nil {
		return false // the controller asks too, and reports it
	}
	before := d.mirror()
	trouble := d.choose(self)
	d.nextSearch = time.Now().Add(searchEvery)
	d.mu.Lock()
	d.trouble = trouble
	d.mu.Unlock()
	return d.mirror() != before
}

// choose follows the first directory that is the agent's. It returns what the operator should mend.
func (d *dataDirectory) choose(self consul.Self) error {
	var wrongSetting error
	if d.given.Path != "" {
		wrongSetting = d.use(d.given.Path, self)
		if wrongSetting == nil {
			return nil
		}
	}
	if self.DataDir == "" {
		return cmp.Or(wrongSetting, errors.New("the Consul agent has no data directory, as with -dev"))
	}
	if err := d.use(self.DataDir, self); err != nil {
		return cmp.Or(wrongSetting, fmt.Errorf("the Consul agent's data directory cannot be read: %w", err))
	}
	if wrongSetting != nil {
		return fmt.Errorf("-consul-data-dir: %w; regkeep reads %s, which the agent names, so remove the setting", wrongSetting, self.DataDir)
	}
	return nil
}

func (d *dataDirectory) use(path string, self consul.Self) error {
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

func (d *dataDirectory) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, mirror := range d.mirrors {
		mirror.Close()
	}
}
