package servers

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"regkeep/agent/setup"
	"regkeep/agent/setup/model"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// Vault shows a secret ID only once, so a run that is killed can lose one. Before it asks, a run therefore
// puts a file in the folder with a random label in its name, and gives the secret ID that label. The answer
// goes in that file, which is then renamed. A run that finds such a file destroys what has the label, and asks again.
const pendingPrefix = ".pending-"

// wrapFor is the time in which a wrapped secret ID must reach its node.
const wrapFor = time.Hour

// secretID is what is to be done about a folder's secret ID.
type secretID struct {
	makes     bool
	label     string   // of an earlier run that did not finish, or ""
	lost      []string // the accessors of what that run was given
	isRefused bool     // the folder has one that will not do, and none is made
	isAway    bool     // the role has one, and the folder has none
}

func appRolePath(node model.Node) string {
	return "auth/" + node.AppRoleMount + "/role/" + node.AppRole
}

// roleID is the zero Token if the role does not exist.
func (r *run) roleID(ctx context.Context, node model.Node) (secret.Token, error) {
	answer, err := readVault[struct {
		ID string `json:"role_id"`
	}](ctx, r.vault, appRolePath(node)+"/role-id")
	if answer == nil {
		return secret.Token{}, err
	}
	return secret.New(answer.ID), err
}

func (r *run) examineSecretID(ctx context.Context, f *folder) error {
	for _, name := range f.had {
		if label, ok := strings.CutPrefix(name, pendingPrefix); ok {
			f.label = label
		}
	}
	role := appRolePath(f.node)
	if r.found[ref{loginRole, role}] == nil {
		f.makes = true
		return nil
	}
	hasFile := slices.Contains(f.had, secretIDName)
	if hasFile {
		good, err := r.isGood(ctx, f)
		if good || err != nil {
			f.isOpen = f.isOpen || !isPrivate(filepath.Join(f.path, secretIDName))
			return err
		}
	}
	accessors, err := listVault(ctx, r.vault, role+"/secret-id")
	if err != nil {
		return err
	}
	switch {
	case f.label != "" && !hasFile:
		f.makes = true
		f.lost, err = r.labelled(ctx, role, accessors, f.label)
	case len(accessors) == 0 || r.NewSecretID:
		f.makes = true
	case r.wanted[ref{loginRole, role}].node == "" && !hasFile:
		f.makes, err = r.hasNoneFor(ctx, f.node, accessors)
		f.isAway = !f.makes
	default:
		f.isRefused, f.isAway = hasFile, !hasFile
	}
	return err
}

// isGood asks Vault about the folder's secret ID. A wrapping token cannot be asked about once it is spent,
// so one is good while it lies beside the right role ID and the role has a secret ID.
func (r *run) isGood(ctx context.Context, f *folder) (bool, error) {
	text, err := secret.ReadFile(filepath.Join(f.path, secretIDName))
	isWrapped := strings.Contains(text.Reveal(), ".") // as in Vault's tokens, and not in a UUID
	if err != nil || isWrapped != f.node.Wrapped {
		return false, nil
	}
	role := appRolePath(f.node)
	if isWrapped {
		accessors, err := listVault(ctx, r.vault, role+"/secret-id")
		isOtherRole := slices.ContainsFunc(f.stale, func(stale file) bool { return stale.name == roleIDName })
		return len(accessors) > 0 && !isOtherRole, err
	}
	question := put(role+"/secret-id/lookup", struct {
		ID string `json:"secret_id"`
	}{text.Reveal()})
	question.hide = text
	facts, err := r.askAbout(ctx, question)
	return facts != nil, err
}

// secretIDFacts has the metadata that setup gives a secret ID.
type secretIDFacts struct{ Metadata secretIDLabels }

type secretIDLabels struct {
	Label string `json:"regkeep_setup"`
	Node  string `json:"regkeep_node"`
}

// askAbout returns nil if Vault has no such secret ID.
func (r *run) askAbout(ctx context.Context, question request) (*secretIDFacts, error) {
	answer, err := ask[vaultAnswer[secretIDFacts]](ctx, r.vault, question)
	if hasStatus(err, http.StatusNotFound) {
		return nil, nil
	}
	return answer.Data, err
}

type accessorBody struct {
	Accessor string `json:"secret_id_accessor"`
}

// labelsOf asks once for each accessor, also when many nodes share the role.
func (r *run) labelsOf(ctx context.Context, role, accessor string) (secretIDLabels, error) {
	r.mu.Lock()
	labels, known := r.labels[accessor]
	r.mu.Unlock()
	if known {
		return labels, nil
	}
	facts, err := r.askAbout(ctx, put(role+"/secret-id-accessor/lookup", accessorBody{accessor}))
	if facts == nil || err != nil {
		return labels, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.labels[accessor] = facts.Metadata
	return facts.Metadata, nil
}

func (r *run) labelled(ctx context.Context, role string, accessors []string, label string) (found []string, err error) {
	for _, accessor := range accessors {
		labels, err := r.labelsOf(ctx, role, accessor)
		if err != nil {
			return nil, err
		}
		if labels.Label == label {
			found = append(found, accessor)
		}
	}
	return found, nil
}

// hasNoneFor is for a role that nodes share, where each node has a secret ID of its own.
func (r *run) hasNoneFor(ctx context.Context, node model.Node, accessors []string) (bool, error) {
	for _, accessor := range accessors {
		labels, err := r.labelsOf(ctx, appRolePath(node), accessor)
		if err != nil || labels.Node == node.Name {
			return false, err
		}
	}
	return true, nil
}

func (r *run) makeSecretID(ctx context.Context, f *folder) error {
	role := appRolePath(f.node)
	for _, accessor := range f.lost {
		if _, err := r.vault.send(ctx, put(role+"/secret-id-accessor/destroy", accessorBody{accessor})); err != nil {
			return err
		}
	}
	if f.label == "" {
		f.label = rand.Text()
	}
	pending := filepath.Join(f.path, pendingPrefix+f.label)
	to, err := os.OpenFile(pending, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|syscall.O_NOFOLLOW, 0o600)
	if err != nil {
		return cannotWrite(pending, err)
	}
	given, err := r.askForSecretID(ctx, f)
	if err != nil {
		_ = to.Close()
		return err
	}
	_, err = to.WriteString(given.Reveal())
	if err := cmp.Or(err, to.Close()); err != nil {
		return cannotWrite(pending, err)
	}
	return cannotWrite(f.path, os.Rename(pending, filepath.Join(f.path, secretIDName)))
}

func (r *run) askForSecretID(ctx context.Context, f *folder) (secret.Token, error) {
	question := put(appRolePath(f.node)+"/secret-id", struct {
		Metadata string `json:"metadata"`
	}{string(encode(secretIDLabels{f.label, f.node.Name}))})
	if f.node.Wrapped {
		question.wrapFor = wrapFor
	}
	answer, err := ask[struct {
		Data struct {
			ID string `json:"secret_id"`
		}
		Wrapping struct{ Token string } `json:"wrap_info"`
	}](ctx, r.vault, question)
	given := secret.New(answer.Data.ID + answer.Wrapping.Token) // it has one of them
	if err == nil && given.IsZero() {
		return given, errors.New("the answer for " + question.path + " has no secret ID; check VAULT_ADDR")
	}
	return given, err
}

func (r *run) noteSecretIDs(folders []*folder) {
	var away []string
	wraps := false
	for _, f := range folders {
		if f.isAway {
			away = append(away, f.node.Name)
		}
		wraps = wraps || (f.makes && f.node.Wrapped)
	}
	if len(away) > 0 {
		r.note("The secret ID of " + problem.Some(away) + " was made earlier and is not in " + r.Out + ". " +
			"A node keeps the one that it has, also when it is given this folder. " +
			"If it is lost, give -new-secret-id to make a second.")
	}
	if wraps {
		r.note("A wrapped secret ID must reach its node's daemon within an hour.")
	}
}

// planSecretIDRemoval destroys the nodes' secret IDs of a shared role that stays. A role that goes takes its own.
func (r *run) planSecretIDRemoval(ctx context.Context, stays func(role ref) bool) (steps []*step, err error) {
	path := appRolePath(r.model.Nodes[0]) // a role that is shared is that of every node
	role := ref{loginRole, path}
	if r.found[role] == nil || r.wanted[role] == nil || r.wanted[role].node != "" || !stays(role) {
		return nil, nil
	}
	accessors, err := listVault(ctx, r.vault, path+"/secret-id")
	if err != nil {
		return nil, err
	}
	for _, accessor := range accessors {
		labels, err := r.labelsOf(ctx, path, accessor)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(r.Nodes, labels.Node) {
			continue
		}
		destroy := put(path+"/secret-id-accessor/destroy", accessorBody{accessor})
		steps = append(steps, &step{
			Change: setup.Change{Action: setup.Delete, Kind: "secret-id", Name: labels.Node},
			needs:  []capability{may(destroy.path, "update")},
			do: func(ctx context.Context) error {
				_, err := r.vault.send(ctx, destroy)
				return err
			},
		})
	}
	return steps, nil
}
