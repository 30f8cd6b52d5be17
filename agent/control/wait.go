package control

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"regkeep/agent/config"
	"regkeep/tokens/wait"
)

// AgentTokens is the daemon's answer to `regkeep wait`.
type AgentTokens struct {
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

// TokensFile is what `regkeep wait -json` prints.
type TokensFile struct {
	File   string      `json:"file"`
	Tokens []FileToken `json:"tokens"`
}

// AwaitTokensFile returns once the daemon's agent_tokens_file is as good as it can be. It also
// waits for the daemon to start. If that keeps no such file, the error is config.ErrSetup.
func (c Client) AwaitTokensFile(ctx context.Context, timeout time.Duration) (TokensFile, error) {
	const retryEvery = 100 * time.Millisecond
	for end := time.Now().Add(timeout); ; {
		left := max(time.Until(end), 0)
		answer, err := ask[AgentTokens](ctx, c, routeWait, nothing{}, left)
		switch {
		case err == nil && answer.Never:
			return TokensFile{}, config.BadSetup("%s", answer.Waiting)
		case err == nil && answer.Waiting != "":
			return TokensFile{}, fmt.Errorf("%s is not ready after %s: %s", answer.Path, timeout, answer.Waiting)
		case err == nil:
			return TokensFile{File: answer.Path, Tokens: append([]FileToken{}, answer.Tokens...)}, nil
		case errors.Is(err, fs.ErrPermission) || time.Until(end) < retryEvery || !wait.Sleep(ctx, retryEvery):
			return TokensFile{}, err
		}
	}
}
