package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"time"

	"regkeep/agent/internal/control"
	"regkeep/tokens/wait"
)

// TokensFile is what `regkeep wait -json` prints.
type TokensFile struct {
	File string `json:"file"`
	// Tokens is empty if the daemon is of an earlier release.
	Tokens []FileToken `json:"tokens"`
}

// AwaitTokensFile returns once the daemon's agent_tokens_file is as good as it can be. It also
// waits for the daemon to start. If that keeps no such file, the error wraps ErrSetup.
func (c Control) AwaitTokensFile(ctx context.Context, timeout time.Duration) (TokensFile, error) {
	const retryEvery = 100 * time.Millisecond
	for end := time.Now().Add(timeout); ; {
		left := max(time.Until(end), 0)
		path := fmt.Sprintf("/wait?timeout=%dns", left)
		answer, err := control.Ask[agentTokens](ctx, c.StateDir, http.MethodPost, path, left)
		switch {
		case err == nil && answer.Never:
			return TokensFile{}, badSetup("%s", answer.Waiting)
		case err == nil && answer.Waiting != "":
			return TokensFile{}, fmt.Errorf("%s is not ready after %s: %s", answer.Path, timeout, answer.Waiting)
		case err == nil:
			return TokensFile{File: answer.Path, Tokens: append([]FileToken{}, answer.Tokens...)}, nil
		case errors.Is(err, fs.ErrPermission) || time.Until(end) < retryEvery || !wait.Sleep(ctx, retryEvery):
			return TokensFile{}, err
		}
	}
}
