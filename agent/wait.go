package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"regkeep/agent/control"
	"regkeep/agent/internal/tokenset"
	"regkeep/tokens/secret"
	"regkeep/tokens/wait"
)

// lookEvery paces the waits for the tokens file.
const lookEvery = 50 * time.Millisecond

// confirmWithin bounds how long an agent that hangs delays the answer.
const confirmWithin = 2 * time.Second

// AwaitAgentTokens waits until the agent could start from its tokens file, or ctx ends. It
// has each token asked about anew, since it may have been revoked or deleted meanwhile. While the agent
// is down only a new lease is sure to be alive, so the keeper then gets one.
func (d *daemon) AwaitAgentTokens(ctx context.Context) control.AgentTokens {
	for since := time.Now(); ; {
		settings := d.settings()
		answer := control.AgentTokens{Path: settings.AgentTokensFile}
		switch {
		case answer.Path == "":
			return control.AgentTokens{Never: true, Waiting: "the daemon has no agent_tokens_file, " +
				"so there is nothing to wait for; set it, or do not run regkeep wait"}
		case settings.DryRun:
			return control.AgentTokens{Never: true, Waiting: "the daemon runs with -dry-run, " +
				"and does not write " + answer.Path}
		case d.inForce.Load().owner == ownerMisnamed:
			if _, wrong := d.otherName(settings, "", false); wrong != nil {
				return control.AgentTokens{Never: true, Waiting: answer.Path + " is left as it is: " + wrong.Error()}
			}
		}
		answer.Waiting = d.whyAgentMustWait(since)
		if answer.Waiting == "" {
			answer.Tokens, answer.Waiting = d.confirmFileTokens(ctx)
			since = time.Now() // if one is dead, its keeper must ask again
		}
		if answer.Waiting == "" || !wait.Sleep(ctx, lookEvery) {
			return answer
		}
	}
}

// whyAgentMustWait is "" if each token in the file is current, and its keeper has asked about it after since.
// It asks for what is missing.
func (d *daemon) whyAgentMustWait(since time.Time) (why string) {
	keepers, agentSlots := d.keepers.Now(), d.slots()
	if !keepers.Started() {
		return "the daemon is starting"
	}
	if d.inForce.Load().owner < ownerPresumed {
		return "the Consul agent has not shown that it is the node of the settings; see regkeep status"
	}
	inFile, err := agentSlots.InFile()
	if err != nil {
		agentSlots.Doubt()
		return err.Error()
	}
	for _, name := range slices.Sorted(maps.Keys(inFile)) {
		keeper, state := keepers.Get(name), keepers.StateOf(name)
		switch {
		case keeper == nil:
			why = "the settings are being reloaded"
		case state.FitToStart.Before(since):
			keeper.Suspect()
			why = fmt.Sprintf("the %s token has no live lease", name)
		case state.Current != inFile[name]:
			agentSlots.Doubt()
			why = fmt.Sprintf("it does not have the current %s token", name)
		default:
			continue
		}
		for _, p := range state.Problems {
			why += "; " + p.Message
		}
	}
	return why
}

// confirmFileTokens asks Consul about each of regkeep's tokens in the file. why is set if one is dead.
func (d *daemon) confirmFileTokens(ctx context.Context) (list []control.FileToken, why string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), confirmWithin)
	defer cancel()
	inFile, err := d.slots().InFile()
	if err != nil {
		return nil, err.Error()
	}
	for _, t := range d.settings().Tokens() {
		token := inFile[t.Name]
		if token.IsZero() {
			continue
		}
		switch _, err := tokenset.Inspector(t, d.consul()).Lifetime(ctx, token); {
		case err == nil:
			list = append(list, control.FileToken{Name: t.Name, Basis: control.BasisConsul})
		case errors.Is(err, secret.ErrDead):
			return nil, fmt.Sprintf("Consul does not know the %s token", t.Name)
		case t.Leased():
			list = append(list, control.FileToken{Name: t.Name, Basis: control.BasisLease, Reason: err.Error()})
		default:
			list = append(list, control.FileToken{Name: t.Name, Basis: control.BasisFile, Reason: err.Error()})
		}
	}
	return list, ""
}
