package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/registry/consul"
	"regkeep/tokens"
	"regkeep/tokens/wait"
)

// lookEvery paces the waits for the tokens file.
const lookEvery = 50 * time.Millisecond

// agentTokens is the daemon's answer to `regkeep wait`.
type agentTokens struct {
	Path string `json:"path"`
	// Waiting says why the file is not ready, if it is not. Never is set if only other settings would help.
	Waiting string      `json:"waiting,omitempty"`
	Never   bool        `json:"never,omitempty"`
	Tokens  []FileToken `json:"tokens,omitempty"`
}

// FileToken says what is known of one name's token in the agent_tokens_file.
type FileToken struct {
	Name string `json:"name"`
	// Basis is "consul" if the servers have just said that they know the token. Otherwise it is
	// "lease" or "file", which is all that speaks for it, and Reason says why Consul did not.
	Basis  string `json:"basis"`
	Reason string `json:"reason,omitempty"`
}

// The values of FileToken.Basis.
const (
	BasisConsul = "consul"
	BasisLease  = "lease"
	BasisFile   = "file"
)

// confirmWithin bounds how long an agent that hangs delays the answer.
const confirmWithin = 2 * time.Second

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
		if answer.Waiting == "" {
			answer.Tokens, answer.Waiting = s.confirmFileTokens(ctx)
			since = time.Now() // if one is dead, its keeper must ask again
		}
		if answer.Waiting == "" || !wait.Sleep(ctx, lookEvery) {
			return answer
		}
	}
}

// whyAgentMustWait is "" if each token in the file is current, and its keeper has asked about it after since.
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

// confirmFileTokens asks Consul about each of regkeep's tokens in the file. why is set if one is dead.
func (s *session) confirmFileTokens(ctx context.Context) (list []FileToken, why string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), confirmWithin)
	defer cancel()
	inFile, err := s.slots.Load().InFile()
	if err != nil {
		return nil, err.Error()
	}
	for _, t := range s.settings.Tokens() {
		token := inFile[t.Name]
		if token.IsZero() {
			continue
		}
		var inspector tokens.Inspector = s.consul
		if slices.Contains(t.AgentSlots, consul.SlotReplication) {
			inspector = consul.Primary{Client: s.consul}
		}
		switch _, err := inspector.Lifetime(ctx, token); {
		case err == nil:
			list = append(list, FileToken{Name: t.Name, Basis: BasisConsul})
		case errors.Is(err, tokens.ErrDead):
			return nil, fmt.Sprintf("Consul does not know the %s token", t.Name)
		case t.Leased():
			list = append(list, FileToken{Name: t.Name, Basis: BasisLease, Reason: err.Error()})
		default:
			list = append(list, FileToken{Name: t.Name, Basis: BasisFile, Reason: err.Error()})
		}
	}
	return list, ""
}
