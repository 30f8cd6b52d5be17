package agent

import (
	"context"
	"time"

	"regkeep/agent/internal/slots"
	"regkeep/agent/internal/tokenset"
	"regkeep/tokens/textfile"
	"regkeep/tokens/wait"
)

// lookAtFilesEvery is how soon regkeep notices that a file of its own was deleted or changed.
const lookAtFilesEvery = 2 * time.Second

// keptFile is a file that regkeep writes for others to read.
type keptFile struct {
	path string
	// mend has its writer put it right. It does not block.
	mend func()
	seen textfile.Stamp
}

func (s *session) keptFiles(keepers *tokenset.Set, agentSlots *slots.Slots) (files []*keptFile) {
	for _, t := range s.settings.Tokens() {
		if t.TokenSink != "" {
			files = append(files, &keptFile{path: t.TokenSink, mend: keepers.Get(t.Name).CheckSinks})
		}
	}
	if path := s.settings.AgentTokensFile; path != "" {
		files = append(files, &keptFile{path: path, mend: agentSlots.Doubt})
	}
	return files
}

// watchKeptFiles has each file checked when it has changed, until ctx ends. It polls, since
// that also sees a directory that was replaced, and costs one stat for each file.
func watchKeptFiles(ctx context.Context, files []*keptFile) {
	for _, f := range files {
		f.seen = textfile.Stat(f.path)
	}
	for len(files) > 0 && wait.Sleep(ctx, lookAtFilesEvery) {
		for _, f := range files {
			// A file that was written and deleted between two looks is missing at both.
			if f.seen.Outdated() || f.seen.Missing() {
				f.seen = textfile.Stat(f.path)
				f.mend()
			}
		}
	}
}
