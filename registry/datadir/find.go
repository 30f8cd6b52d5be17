package datadir

import (
	"cmp"
	"errors"
	"fmt"
)

// ErrNone is Find's error for an agent that keeps no files.
var ErrNone = errors.New("the Consul agent has no data directory, as with -dev")

// Find returns the first directory that is the agent's and that open takes: d itself, if it has a
// Path, or else the one that the agent names. The Path of found is empty if there is none.
//
// If d has a Path, an error says what is wrong with that, even where the other was found.
func (d Dir) Find(nodeID, agentPath string, open func(Dir) error) (found Dir, err error) {
	try := func(dir Dir) error {
		if err := dir.BelongsTo(nodeID, agentPath); err != nil {
			return err
		}
		return open(dir)
	}
	if d.Path != "" {
		err = try(d)
		if err == nil {
			return d, nil
		}
	}
	if agentPath == "" {
		return Dir{}, cmp.Or(err, ErrNone)
	}
	d.Path = agentPath
	if namedErr := try(d); namedErr != nil {
		return Dir{}, cmp.Or(err, fmt.Errorf("the Consul agent's data directory cannot be read: %w", namedErr))
	}
	return d, err
}
