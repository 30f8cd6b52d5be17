package servers

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"regkeep/agent/setup"
)

// apply returns the steps to show. Steps of one kind and action follow each other, and are made at once.
func (r *run) apply(ctx context.Context, steps []*step) ([]*step, error) {
	if blocking := slices.DeleteFunc(slices.Clone(steps), func(s *step) bool { return !s.blocks }); len(blocking) > 0 {
		r.notes = nil
		return blocking, nil
	}
	todo := slices.DeleteFunc(slices.Clone(steps), func(s *step) bool { return s.do == nil })
	if err := r.checkConsulRights(ctx, todo); err != nil {
		return steps, err
	}
	if err := r.checkVaultRights(ctx, todo); err != nil {
		return steps, err
	}
	progress := r.count("Applying", len(todo))
	for len(todo) > 0 {
		end := 1
		for end < len(todo) && todo[end].Kind == todo[0].Kind && todo[end].Action == todo[0].Action {
			end++
		}
		err := each(ctx, progress, todo[:end], func(s *step) error {
			err := s.do(ctx)
			s.Done = err == nil
			return err
		})
		if err != nil {
			return steps, err
		}
		todo = todo[end:]
	}
	return steps, nil
}

var errNoACLWrite = errors.New(`the token in CONSUL_HTTP_TOKEN may not change ACLs; give one that has acl = "write"`)

// checkConsulRights takes a refusal to answer for "not known", since an agent may block the question.
func (r *run) checkConsulRights(ctx context.Context, steps []*step) error {
	if !slices.ContainsFunc(steps, func(s *step) bool { return s.writesConsul }) {
		return nil
	}
	question := put("internal/acl/authorize", []struct{ Resource, Access string }{{"acl", "write"}})
	question.method = http.MethodPost
	answers, err := ask[[]struct{ Allow bool }](ctx, r.consul, question)
	if _, refused := errors.AsType[*refusal](err); refused {
		return nil
	}
	if len(answers) == 1 && !answers[0].Allow {
		return errNoACLWrite
	}
	return err
}

// capability is a right in Vault. Any of its names will do.
type capability struct {
	path  string
	names []string
}

func may(path string, names ...string) capability { return capability{path, names} }

// toWrite follows Vault, which asks for "create" only where it first looks whether the object exists.
func toWrite(o *object, action setup.Action) []capability {
	switch {
	case o.kind == authMount:
		return []capability{may(o.path, "update"), may(o.path, "sudo")}
	case action == setup.Update, o.kind == engine, o.kind == engineConfig, o.kind == vaultRole:
		return []capability{may(o.path, "update")}
	case o.kind == loginRole && strings.Contains(o.path, "/role/"):
		return []capability{may(o.path, "create")}
	}
	return []capability{may(o.path, "update", "create")} // it depends on the version
}

func toDelete(o *object) []capability {
	needs := []capability{may(o.path, "delete")}
	switch {
	case o.kind == authMount:
		return append(needs, may(o.path, "sudo"))
	case o.kind == vaultRole && o.alive > 0:
		return append(needs, may(revocationPath(o.ref), "update"), may(revocationPath(o.ref), "sudo"))
	}
	return needs
}

// checkVaultRights takes a denial of the question for "not known". It is in the default policy, which a token may lack.
func (r *run) checkVaultRights(ctx context.Context, steps []*step) error {
	const mostAtOnce = 200
	var needs []capability
	for _, s := range steps {
		needs = append(needs, s.needs...)
	}
	chunks := slices.Collect(slices.Chunk(needs, mostAtOnce))
	return each(ctx, r.count("Checking rights", len(chunks)), chunks, func(chunk []capability) error {
		var question struct {
			Paths []string `json:"paths"`
		}
		for _, need := range chunk {
			question.Paths = append(question.Paths, need.path)
		}
		answer, err := ask[struct{ Data map[string][]string }](ctx, r.vault, put("sys/capabilities-self", question))
		if hasStatus(err, http.StatusForbidden) {
			return nil
		}
		if err != nil {
			return err
		}
		for _, need := range chunk {
			suffices := func(name string) bool { return name == "root" || slices.Contains(need.names, name) }
			if !slices.ContainsFunc(answer.Data[need.path], suffices) {
				return fmt.Errorf("the token in VAULT_TOKEN lacks the capability %q on %s; give one that has it",
					need.names[0], need.path)
			}
		}
		return nil
	})
}
