package tokens

import (
	"context"
	"fmt"
	"os"

	"regkeep/tokens/internal/privatefile"
	"regkeep/tokens/secret"
)

// fileSink is the path of a file that holds the bare token, with mode 0600.
type fileSink string

func (f fileSink) Name() string { return string(f) }

func (f fileSink) Put(_ context.Context, token secret.Token) error {
	privatefile.RemoveLeftovers(string(f))
	if err := privatefile.Write(string(f), []byte(token.Reveal())); err != nil {
		return fmt.Errorf("%w; make its directory writable for this user", err)
	}
	return nil
}

// Holds also corrects the file's mode, and is false if it cannot.
func (f fileSink) Holds(token secret.Token) bool {
	path := string(f)
	have, err := secret.ReadFile(path)
	if err != nil || have != token {
		return false
	}
	if info, err := os.Stat(path); err == nil && info.Mode().Perm() != 0o600 {
		return os.Chmod(path, 0o600) == nil
	}
	return true
}
