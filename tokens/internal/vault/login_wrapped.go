package vault

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"regkeep/tokens/internal/privatefile"
	"regkeep/tokens/internal/refusal"
	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// unwrappedName is the file in the state directory that keeps the secret ID, since a
// wrapping token works once.
const unwrappedName = "unwrapped-secret-id.json"

// ErrNotSpent is wrapped by the error of a command that runs once, when its login would
// use up a credential and it was not asked to.
var ErrNotSpent = errors.New("it may be good for one use only, so it is not spent without -spend-credential")

// Wrapped is AppRole with a wrapping token in the secret ID file.
type Wrapped struct {
	AppRole
	Role string // the only role whose secret ID is accepted; empty for any

	kept    unwrapped
	unsaved bool
	// refusals is only in memory: a lookup locks nobody out.
	refusals refusal.Log
}

// unwrapped is a secret ID, and the wrapping token that it came in.
type unwrapped struct {
	Wrapping secret.Fingerprint `json:"wrapping"`
	SecretID privatefile.Token  `json:"secret_id"`
	Limited  bool               `json:"limited,omitzero"` // in its number of uses
}

type wrappingBody struct {
	Token bodySecret `json:"token"`
}

func (b wrappingBody) secrets() []secret.Token { return []secret.Token{b.Token.Token} }

// logIn goes on with the last secret ID if the file is of no use. The Session reports that.
func (w *Wrapped) logIn(ctx context.Context, s *Session) (*login, error) {
	daemon := s.daemonStore == nil
	if err := w.receive(ctx, s); err != nil && (!daemon || w.kept.SecretID.IsZero()) {
		return nil, err
	}
	if w.kept.Limited && s.sparing {
		return nil, fmt.Errorf("the daemon has unwrapped the secret ID in %s, and has no login to share; %w", w.SecretIDFile, ErrNotSpent)
	}
	c, err := w.credential(w.kept.SecretID.Token)
	if err != nil {
		return nil, err
	}
	return s.logInWith(ctx, c)
}

// wouldSpend is false for a file that the daemon has not taken up, so that logIn says what is wrong with it.
func (w *Wrapped) wouldSpend(s *Session, _ login) bool {
	_, isNew, err := w.read(s)
	return err == nil && !isNew && w.kept.Limited
}

// checkFiles reads only the role ID. The secret ID file may be gone, and receive reports what is wrong with it.
func (w *Wrapped) checkFiles() error {
	_, err := w.credential(w.kept.SecretID.Token)
	return err
}

// read returns the wrapping token, and whether it is yet to be unwrapped. A file that
// has been unwrapped may be deleted.
func (w *Wrapped) read(s *Session) (wrapping secret.Token, isNew bool, err error) {
	if w.kept.SecretID.IsZero() && s.sharedDir() != "" {
		text, _ := textfile.Read(filepath.Join(s.sharedDir(), unwrappedName), maxAnswer)
		_ = json.Unmarshal(text, &w.kept) // without it, the wrapping token is found spent
	}
	wrapping, err = secret.ReadFile(w.SecretIDFile)
	switch {
	case err == nil:
		return wrapping, wrapping.Fingerprint() != w.kept.Wrapping, nil
	case errors.Is(err, os.ErrNotExist) && !w.kept.SecretID.IsZero():
		return wrapping, false, nil
	}
	return wrapping, false, fmt.Errorf("cannot read the secret ID file: %w; put a wrapping token there, readable by this user", err)
}

// receive unwraps a new token at once, since it may expire long before the next login.
func (w *Wrapped) receive(ctx context.Context, s *Session) error {
	wrapping, isNew, err := w.read(s)
	if err == nil && isNew {
		err = w.unwrap(ctx, s, wrapping)
	}
	if err != nil || !w.unsaved || s.config.StateDir == "" {
		return err
	}
	path := filepath.Join(s.config.StateDir, unwrappedName)
	text, err := json.Marshal(w.kept)
	if err == nil {
		textfile.RemoveLeftovers(path)
		err = textfile.Replace(path, text, textfile.Access{})
	}
	if err != nil {
		return fmt.Errorf("cannot write %s: %w; free some space or fix the permissions, or a restart or a reload will lose the secret ID", path, err)
	}
	w.unsaved = false
	return nil
}

func (w *Wrapped) unwrap(ctx context.Context, s *Session, wrapping secret.Token) error {
	if err := w.checkOrigin(ctx, s, wrapping); err != nil {
		return err
	}
	if s.sparing {
		return fmt.Errorf("the wrapping token in %s is valid; %w", w.SecretIDFile, ErrNotSpent)
	}
	answer, err := s.client.do(ctx, request{token: wrapping, path: "sys/wrapping/unwrap", body: noParameters{}, makes: true})
	if err != nil {
		return explain(err, "unwrap the secret ID", w.ifSpent())
	}
	text, _ := answer.Data["secret_id"].(string)
	if text == "" {
		return fmt.Errorf("the wrapping token in %s held no secret ID; wrap the answer of vault write -f auth/%s/role/ROLE/secret-id", w.SecretIDFile, s.config.Mount)
	}
	uses, _ := answer.Data["secret_id_num_uses"].(json.Number)
	w.kept, w.unsaved = unwrapped{wrapping.Fingerprint(), privatefile.Token{Token: secret.New(text)}, uses != "0"}, true
	s.config.Log.Info("unwrapped a secret ID", "wrapping_token_fingerprint", string(w.kept.Wrapping))
	return nil
}

// checkOrigin does not spend the token. Whoever has unwrapped a secret ID on its way
// here can wrap it again, but not at the role's path.
func (w *Wrapped) checkOrigin(ctx context.Context, s *Session, wrapping secret.Token) error {
	id := s.idOf(credential{text: wrapping})
	if earlier := w.refusals.Find(id, refusal.Short()); earlier.Holds() {
		return errors.New(earlier.Cause)
	}
	answer, err := s.client.do(ctx, request{path: "sys/wrapping/lookup", body: wrappingBody{bodySecret{wrapping}}})
	if err != nil && !answered(err, http.StatusBadRequest) && !answered(err, http.StatusForbidden) {
		return explain(err, "look up the wrapping token", w.ifSpent())
	}
	if err != nil {
		err = explain(err, "use the wrapping token", w.ifSpent())
	} else if origin, _ := answer.Data["creation_path"].(string); !w.isRolePath(origin, s.config.Mount) {
		err = fmt.Errorf("the wrapping token in %s was made at %.100q, not at auth/%s/role/%s/secret-id, so it is not unwrapped; "+
			"someone may have read the secret ID on its way, so find out who made it", w.SecretIDFile, origin, s.config.Mount, cmp.Or(w.Role, "ROLE"))
	}
	if err != nil {
		w.refusals.Add(id, refusal.Short(), err.Error())
	}
	return err
}

func (w *Wrapped) isRolePath(path, mount string) bool {
	rest, atMount := strings.CutPrefix(path, "auth/"+mount+"/role/")
	role, last, _ := strings.Cut(rest, "/")
	return atMount && (w.Role == "" || strings.EqualFold(role, w.Role)) && (last == "secret-id" || last == "custom-secret-id")
}

func (w *Wrapped) ifSpent() string {
	return "the token in " + w.SecretIDFile + " is spent, has expired or wraps nothing; put a new one there. " +
		"If the daemon has spent it, run as its user and with its -state-dir; if someone else has, destroy that secret ID"
}
