package agent

import (
	"context"

	"regkeep/tokens/textfile"
	"regkeep/tokens/wait"
)

// lookAtFilesEvery is how soon regkeep notices that a file of its own was deleted or changed.
const lookAtFilesEvery = 3 * wait.Beat

// watchKeptFiles has the writer of each sink, and of the agent's tokens file, check it when it has changed.
// It polls until ctx ends, since that also sees a directory that was replaced, and costs one stat for each file.
func (d *daemon) watchKeptFiles(ctx context.Context) {
	seen := map[string]textfile.Stamp{}
	changed := func(path string) bool {
		// A file that was written and deleted between two looks is missing at both.
		if path == "" || !seen[path].Missing() && !seen[path].Outdated() {
			return false
		}
		seen[path] = textfile.Stat(path)
		return true
	}
	for wait.UntilBeat(ctx, lookAtFilesEvery) {
		p, keepers := d.settled()
		for _, t := range p.settings.Tokens() {
			if keeper := keepers.Get(t.Name); keeper != nil && !p.settings.DryRun && changed(t.TokenSink) {
				keeper.CheckSinks()
			}
		}
		if !p.settings.DryRun && changed(p.settings.AgentTokensFile) {
			p.slots.Doubt()
		}
	}
}
