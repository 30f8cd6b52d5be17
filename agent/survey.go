package agent

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"regkeep/agent/internal/consulconf"
	"regkeep/reconcile"
	"regkeep/registry"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

const (
	// surveyEvery is how often the agent's own tokens are looked for, on a node that reports to the fleet.
	surveyEvery = time.Minute
	surveyRetry = 5 * time.Second
	// anonymousAccessor is what some versions answer with if they have no default token.
	anonymousAccessor = "00000000-0000-0000-0000-000000000002"
)

// survey is what could be seen of the tokens that the Consul agent holds besides those of its stored entries.
type survey struct {
	consulconf.Reading
	// defaultToken is the accessor of the agent's default token, or "".
	defaultToken string
	// inFiles says where the configuration has each accessor's token.
	inFiles map[string][]string
	// formerly has the same for tokens that have left the files since the agent started. It may hold them yet.
	formerly map[string][]string
	// unasked is why the agent could not be asked about its default token, or about one in the files.
	unasked error
}

// surveys has what the daemon remembers from one survey to the next, in memory only.
type surveys struct {
	// running lets one survey run at a time. It guards the two fields below it.
	running sync.Mutex
	process string
	seen    map[string][]string // as survey.inFiles, over the life of that process

	last atomic.Pointer[agentAccessors] // nil before the first survey

	mu sync.Mutex
	// evicted has the tokens that evict was asked about, so that a second run can ask Consul about one
	// that has left the node. The token is zero if only its accessor was seen.
	evicted map[string]secret.Token
}

// agentAccessors are those of the Consul agent's default token and of the tokens in its configuration.
type agentAccessors struct {
	sorted []string
	// complete is false while a part of that cannot be read.
	complete bool
}

// keepSurveying keeps surveys.last up to date, while the node reports to the fleet, until ctx ends.
func (d *daemon) keepSurveying(ctx context.Context) {
	for {
		wanted := func(r reconcile.Report) bool { return r.Observed && d.settings().FleetPrefix != "" }
		if _, due := d.reports.await(ctx, wanted); !due {
			return
		}
		pause := surveyEvery
		if d.surveyAgent(ctx).unasked != nil {
			pause = surveyRetry
		}
		if !wait.Sleep(ctx, pause) {
			return
		}
	}
}

// surveyAgent looks for the agent's own tokens now.
func (d *daemon) surveyAgent(ctx context.Context) survey {
	memory := &d.surveys
	memory.running.Lock()
	defer memory.running.Unlock()
	process, reading := d.readConsulConfiguration()
	if memory.seen == nil || process != "" && process != memory.process {
		memory.process, memory.seen = process, map[string][]string{}
	}
	found := survey{Reading: reading, inFiles: map[string][]string{}, formerly: maps.Clone(memory.seen)}
	found.defaultToken, found.unasked = d.consul().DefaultAccessor(ctx)
	accessorOf := func(token secret.Token, mayAsk bool) string {
		accessor := d.log.AccessorOf(token.Fingerprint())
		if accessor == "" && mayAsk && found.unasked == nil {
			accessor, found.unasked = d.consul().Accessor(ctx, token)
		}
		return accessor
	}
	holders := d.log.Holders()
	for _, value := range reading.Values {
		accessor := accessorOf(value.Token, value.IsToken)
		if accessor == "" {
			continue
		}
		found.inFiles[accessor] = append(found.inFiles[accessor], value.Where)
		delete(found.formerly, accessor)
		if _, held := holders[value.Token.Fingerprint()]; !held { // regkeep itself takes its tokens out of the slots
			memory.seen[accessor] = found.inFiles[accessor]
		}
	}

	accessors := slices.AppendSeq(slices.Collect(maps.Keys(found.inFiles)), maps.Keys(found.formerly))
	files, _ := d.dataDir.read() // readConsulConfiguration reports a directory that is not read
	for _, token := range tokensInHeaders(files.Entries) {
		if accessor := accessorOf(token, true); accessor != "" {
			accessors = append(accessors, accessor)
		}
	}
	if found.defaultToken != "" && found.defaultToken != anonymousAccessor {
		accessors = append(accessors, found.defaultToken)
	}
	slices.Sort(accessors)
	memory.last.Store(&agentAccessors{slices.Compact(accessors), found.unasked == nil && len(found.Unreadable) == 0})
	return found
}

var tokenHeader = regexp.MustCompile(`(?i)"x-consul-token":\s*\[\s*"([^"]+)"`)

// tokensInHeaders lists the Consul tokens that the stored checks send with their probes.
func tokensInHeaders(files registry.Set) (found []secret.Token) {
	for _, e := range files {
		for _, match := range tokenHeader.FindAllSubmatch(e.Definition, -1) {
			found = append(found, secret.New(string(match[1])))
		}
	}
	return found
}

// readConsulConfiguration also reads the files in which the agent keeps tokens that it was given while it ran.
// The process is "" if it cannot be seen.
func (d *daemon) readConsulConfiguration() (process string, reading consulconf.Reading) {
	self, mirror := d.reports.read().Self, d.dataDir.mirror()
	if mirror == nil {
		return "", consulconf.Reading{Unreadable: []string{"the Consul agent's data directory is not being read"}}
	}
	agent, err := consulconf.Find(mirror.Path)
	if err == nil {
		reading = agent.Read()
	} else {
		reading.Unreadable = []string{err.Error()}
	}
	addIfThere := func(name string) {
		path := filepath.Join(mirror.Path, name)
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			reading.AddFile(path, path)
		}
	}
	if self.PersistsTokens {
		addIfThere("acl-tokens.json")
	}
	if self.AutoConfig {
		addIfThere("auto-config.json")
	}
	return agent.ID, reading
}

// configuredEntries is a reconcile.Options.Configured.
func (d *daemon) configuredEntries() (keys []registry.Key, known bool) {
	_, reading := d.readConsulConfiguration()
	return reading.Entries, len(reading.Unreadable) == 0
}

// forgetFormer takes an operator's word that the agent has reloaded since a token left its files.
func (m *surveys) forgetFormer(accessor string) {
	m.running.Lock()
	defer m.running.Unlock()
	delete(m.seen, accessor)
}

func (m *surveys) noteEvicted(accessor string, token secret.Token) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.evicted[accessor] = token
}

func (m *surveys) evictedBefore(accessor string) (token secret.Token, shown bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	token, shown = m.evicted[accessor]
	return token, shown
}
