package agent

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/tokens/wait"
)

// lookEvery paces the waits for the tokens file.
const lookEvery = 50 * time.Millisecond

// agentTokens is the daemon's answer to `regkeep wait`.
type agentTokens struct {
	Path string `json:"path"`
	// Waiting says why the file is not ready, if it is not. Never is set if only other settings would help.
	Waiting string `json:"waiting,omitempty"`
	Never   bool   `json:"never,omitempty"`
}

// awaitAgentTokens waits until the agent could start from its tokens file, or ctx ends. It
// has each token asked about anew, since it may have been revoked or deleted meanwhile. While the agent
// is down only a new lease is sure to be alive, so the keeper then gets one.
func (d *daemon) awaitAgentTokens(ctx context.Context) agentTokens {
	for since := time.Now(); ; {
		s := d.session.Load()
		answer := agentTokens{Path: s.settings.AgentTokensFile}
		switch {
		case answer.Path == "":
			return agentTokens{Never: true, Waiting: "the daemon has no agent_tokens_file, so there is nothing to wait for; set it, or do not run regkeep wait"}
		case s.settings.DryRun:
			return agentTokens{Never: true, Waiting: "the daemon runs with -dry-run, and does not write " + answer.Path}
		}
		answer.Waiting = s.whyAgentMustWait(since)
		if answer.Waiting == "" || !wait.Sleep(ctx, lookEvery) {
			return answer
		}
	}
}

// whyAgentMustWait is "" if each token in the file is current, and was found alive after since.
// It asks for what is missing.
func (s *session) whyAgentMustWait(since time.Time) (why string) {
	keepers, agentSlots := s.keepers.Load(), s.slots.Load()
	if keepers == nil {
		return "the daemon is starting"
	}
	inFile, err := agentSlots.InFile()
	if err != nil {
		agentSlots.Doubt()
		return err.Error()
	}
	for _, name := range slices.Sorted(maps.Keys(inFile)) {
		keeper := keepers.Get(name)
		state := keeper.State()
		switch {
		case state.FitToStart.Before(since):
			keeper.Suspect()
			why = fmt.Sprintf("the %s token has no live lease", name)
		case state.Current != inFile[name]:
			agentSlots.Doubt()
			why = fmt.Sprintf("it does not have the current %s token", name)
		default:
			continue
		}
		for _, problem := range state.Problems {
			why += "; " + problem.Message
		}
	}
	return why
}
