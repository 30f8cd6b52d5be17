package vault

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"regkeep/tokens/secret"
)

// GivenToken is the Method for a Vault token that someone else supplies: the one
// in File if that is set, else Token.
type GivenToken struct {
	Token secret.Token
	File  string
}

func (g GivenToken) traits() traits {
	if g.File != "" {
		return traits{files: []string{g.File}, followsFiles: true, supplyAnother: "put a new Vault token in " + g.File}
	}
	return traits{supplyAnother: "restart with a new VAULT_TOKEN, or give -vault-auth another login"}
}

func (g GivenToken) resume(stored login) (secret.Token, bool) {
	token, err := g.read()
	return token, err == nil && token.Fingerprint() == stored.ID
}

func (g GivenToken) logIn(ctx context.Context, s *Session) (*login, error) {
	token, err := g.read()
	if err != nil {
		return nil, err
	}
	if s.login != nil && s.login.Token.Token == token {
		return s.login, nil
	}
	found, term, err := s.standingOf(ctx, token)
	if found == unknown {
		return nil, fmt.Errorf("cannot use the Vault token: %w; Vault does not know it, "+
			"so it has expired or was revoked; %s", err, g.traits().supplyAnother)
	}
	// A token without the default policy works, though its lifetime is unknown.
	// It does not replace one that is known to be good.
	mayWork := answered(err, http.StatusForbidden) && (s.login == nil || !s.login.Inspectable)
	if err != nil && !mayWork {
		return nil, explain(err, "use the Vault token", g.traits().supplyAnother)
	}
	return newLogin(token, term, err == nil), nil
}

func (g GivenToken) read() (secret.Token, error) {
	if g.File == "" {
		if g.Token.IsZero() {
			return secret.Token{}, errors.New("no Vault login is configured; give a token file, AppRole files or VAULT_TOKEN")
		}
		return g.Token, nil
	}
	token, err := secret.ReadFile(g.File)
	if err != nil {
		return token, fmt.Errorf("cannot read the Vault token file: %w; put a Vault token there, readable by this user", err)
	}
	return token, nil
}
