package tokens

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"regkeep/tokens/secret"
	"regkeep/tokens/textfile"
)

// Placeholder stands for the token in a FileSink's Template.
const Placeholder = "{token}"

// FileSink is a file that is replaced for each new token.
type FileSink struct {
	Path     string
	Template string // the file's text; if empty, the bare token
	Group    string // the name or number of a group that may read it, if any
}

// SinkAccess returns the access to a FileSink with a Group.
func SinkAccess(group string) (textfile.Access, error) {
	if group == "" {
		return textfile.Access{}, nil
	}
	id := group
	if found, err := user.LookupGroup(group); err == nil {
		id = found.Gid
	}
	gid, err := strconv.ParseUint(id, 10, 31)
	if err != nil {
		return textfile.Access{}, fmt.Errorf("there is no group %.80q in /etc/group; add it, or give its number", group)
	}
	return textfile.Access{Group: new(int(gid))}, nil
}

// Name implements Sink.
func (f FileSink) Name() string { return f.Path }

func (f FileSink) text(token secret.Token) string {
	return strings.ReplaceAll(cmp.Or(f.Template, Placeholder), Placeholder, token.Reveal())
}

// Put implements Sink.
func (f FileSink) Put(_ context.Context, token secret.Token) error {
	access, err := SinkAccess(f.Group)
	if err != nil {
		return err
	}
	switch err := textfile.Replace(f.Path, []byte(f.text(token)), access); {
	case errors.Is(err, syscall.EPERM) && f.Group != "":
		return fmt.Errorf("%w; under systemd, regkeep init systemd-tokens prints what allows it", err)
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w; make its directory, writable for this user", err)
	case err != nil:
		return fmt.Errorf("%w; make its directory writable for this user", err)
	}
	return nil
}

// HoldsUnknown is false for a file that is missing or empty.
func (f FileSink) HoldsUnknown(known []secret.Token) bool {
	have, _ := textfile.Read(f.Path, int64(len(f.Template))+64<<10) // Put reports a file that cannot be replaced
	text := strings.TrimSpace(string(have))
	return text != "" && !slices.ContainsFunc(known, func(token secret.Token) bool { return text == strings.TrimSpace(f.text(token)) })
}

// Holds also corrects the file's group and mode, and is false if it cannot.
func (f FileSink) Holds(token secret.Token) bool {
	want := f.text(token)
	have, err := textfile.Read(f.Path, int64(len(want))+1<<10)
	if err != nil || strings.TrimSpace(string(have)) != strings.TrimSpace(want) {
		return false
	}
	access, err := SinkAccess(f.Group)
	return err == nil && access.Correct(f.Path) == nil
}
