package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/internal/slots"
	"regkeep/tokens"
	"regkeep/tokens/secret"
)

const coldStartCheck = "cold-start"

// checkColdStart looks for what would keep the tokens file from being ready while the agent is down.
func (e *checker) checkColdStart() {
	path := e.settings.AgentTokensFile
	if path == "" {
		return
	}
	if _, err := os.Stat(filepath.Dir(path)); errors.Is(err, fs.ErrNotExist) {
		e.add(Problem, coldStartCheck, "the directory of "+path+" does not exist", "give agent_tokens_file a path in Consul's -config-dir")
	} else if _, err := (slots.File{Path: path}).Read(); err != nil {
		e.add(Problem, coldStartCheck, err.Error(), "")
	}
	if vault, err := url.Parse(e.settings.Vault.Addr); err == nil && strings.HasSuffix(strings.TrimSuffix(strings.ToLower(vault.Hostname()), "."), ".consul") {
		e.add(Problem, coldStartCheck, fmt.Sprintf("Vault's address %s is in Consul's DNS, which the agent does not answer until it has a token from Vault", vault.Hostname()),
			"give vault_addr a name that resolves without this agent")
	}
	for _, t := range e.settings.Tokens() {
		switch {
		case len(t.AgentSlots) == 0:
		case t.Issued(tokens.ByConsul):
			e.addFor(t.Name, Problem, coldStartCheck, "the "+t.Name+" token comes from a login through this agent, so once it has expired, regkeep wait and the agent wait for each other",
				"take it from Vault; or, without auto_encrypt, drop agent_tokens_file and regkeep wait")
		case t.Kind != nil && !t.Leased():
			e.addFor(t.Name, Warning, coldStartCheck, "the "+t.Name+" token has no lease, "+
				"so regkeep wait cannot tell whether it is alive while the agent is down",
				"have "+t.Args[0]+" ready before Consul starts, by something that does not need this agent")
		}
	}
}

// unasked stands in for Consul while its agent cannot be asked, as at a cold start.
type unasked struct{}

func (unasked) Verify(context.Context, secret.Token) error { return nil }

// rehearseColdStart takes each slot's token from Vault, as the daemon must while the agent is down.
func (e *checker) rehearseColdStart(ctx context.Context, sources tokens.Issuers) {
	names := slices.DeleteFunc(slices.Clone(e.settings.Tokens()), func(t config.Token) bool {
		return len(t.AgentSlots) == 0 || !t.Issued(tokens.ByVault)
	})
	if e.settings.AgentTokensFile == "" || len(names) == 0 || !e.checkVault(ctx, sources.Vault) {
		return
	}
	for _, t := range names {
		token, release, err := tokens.Rehearse(ctx, t.Source(t.Name, sources), unasked{}.Verify)
		if err != nil {
			e.notObtained(t.Name, err)
			continue
		}
		e.tokens[t.Name] = &token
		e.releaseLater(ctx, t, release)
	}
	e.checkSharedLogin(ctx, sources.Vault)
}

// judgeColdStart says whether the tokens for the file could be had. It comes last, after their leases have ended.
func (e *checker) judgeColdStart() {
	path := e.settings.AgentTokensFile
	if path == "" || e.has(coldStartCheck) {
		return
	}
	names := slices.Compact(slices.Sorted(maps.Values(e.settings.SlotNames())))
	missing := slices.DeleteFunc(names, func(name string) bool { return e.tokens[name] != nil })
	const unknown = "it is unknown whether the agent can start from "
	switch {
	case len(missing) > 0:
		e.add(Unknown, coldStartCheck, unknown+path+": there is no confirmed token for "+strings.Join(missing, ", "),
			"mend what the other findings name")
	case e.sharesLogin:
		e.add(Unknown, coldStartCheck, unknown+path+": the secret ID was not tried", "")
	case e.self.Node == "":
		e.add(Unknown, coldStartCheck, unknown+path+": Vault gives its tokens, but Consul was not asked about them", "")
	default:
		e.add(OK, coldStartCheck, "Vault gave a token for each slot in "+path+", and Consul confirmed it", "")
	}
}
