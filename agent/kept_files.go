package agent

import (
	"context"
	"time"

	"regkeep/agent/config"
	"regkeep/tokens/textfile"
	"regkeep/tokens/wait"
)

// lookAtFilesEvery is how soon regkeep notices that a file of its own was deleted or changed.
const lookAtFilesEvery = 2 * time.Second

// keptFile is a file that regkeep writes for others to read.
type keptFile struct {
	path string
	// sinkOf is the name whose sink it is, or "" for the agent's tokens file.
	sinkOf string
}

func (d *daemon) keptFiles(settings *config.Settings) (files []keptFile) {
	if settings.DryRun {
		return nil
	}
	for _, t := range settings.Tokens() {
		if t.TokenSink != "" {
			files = append(files, keptFile{t.TokenSink, t.Name})
		}
	}
	if path := settings.AgentTokensFile; path != "" {
		files = append(files, keptFile{path: path})
	}
	return files
}

// watchKeptFiles has each file checked by its writer when it has changed, until ctx ends. It polls,
// since that also sees a directory that was replaced, and costs one stat for each file.
func (d *daemon) watchKeptFiles(ctx context.Context, files []keptFile) {
	seen := make([]textfile.Stamp, len(files))
	for i, f := range files {
		seen[i] = textfile.Stat(f.path)
	}
	for len(files) > 0 && wait.Sleep(ctx, lookAtFilesEvery) {
		for i, f := range files {
			// A file that was written and deleted between two looks is missing at both.
			if !seen[i].Outdated() && !seen[i].Missing() {
				continue
			}
			seen[i] = textfile.Stat(f.path)
			if f.sinkOf == "" {
				d.slots().Doubt()
			} else if keeper := d.keepers.Now().Get(f.sinkOf); keeper != nil {
				keeper.CheckSinks()
			}
		}
	}
}
