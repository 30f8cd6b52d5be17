package servers

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/setup"
	"regkeep/agent/setup/model"
	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// This file plans and carries out the changes to the nodes' folders. folder.go reads and writes their files.

// planFolders has one step for each folder that differs.
func (r *run) planFolders(ctx context.Context) ([]*step, error) {
	if r.Out == "" {
		r.noteUndelivered()
		return nil, nil
	}
	tokens := map[string][]model.ConsulToken{}
	for _, token := range r.model.ConsulTokens {
		tokens[token.Node] = append(tokens[token.Node], token)
	}
	var folders []*folder
	for _, node := range r.model.Nodes {
		path := filepath.Join(r.Out, node.Name)
		folders = append(folders, &folder{node: node, path: path, files: r.filesOf(node, tokens[node.Name])})
	}
	err := each(ctx, r.count("Reading folders", len(folders)), folders, func(f *folder) error {
		return r.examine(ctx, f)
	})
	if err != nil {
		return nil, err
	}
	var steps []*step
	for _, f := range folders {
		steps = append(steps, r.stepsFor(f)...)
	}
	slices.SortStableFunc(steps, func(a, b *step) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Action, b.Action))
	})
	r.noteSecretIDs(folders)
	return steps, nil
}

func (r *run) noteUndelivered() {
	hasAppRole := slices.ContainsFunc(r.model.Nodes, func(n model.Node) bool { return n.AppRole != "" })
	if hasAppRole || len(r.model.ConsulTokens) > 0 {
		r.note("The nodes' credentials were not looked at. With -out DIR, those that are lacking are written there.")
	}
}

func (r *run) filesOf(node model.Node, tokens []model.ConsulToken) []file {
	files := []file{fixedFile(nodeName, secret.New(node.Name+"\n"))}
	for i, settings := range r.Fleet.Files() {
		name := settingsName
		if i > 0 {
			name = filepath.Join(teamsName, filepath.Base(settings.Path))
		}
		files = append(files, fixedFile(name, settings.Text))
	}
	for _, token := range tokens {
		files = append(files, file{token.Name + tokenSuffix, func(ctx context.Context) (secret.Token, error) {
			return r.secretOf(ctx, ref{consulToken, token.Description})
		}})
	}
	if node.AppRole != "" {
		files = append(files, file{name: roleIDName, content: func(ctx context.Context) (secret.Token, error) {
			return r.roleID(ctx, node)
		}})
	}
	return files
}

func (r *run) examine(ctx context.Context, f *folder) error {
	if err := f.list(); err != nil {
		return err
	}
	for _, wanted := range f.files {
		same, err := f.has(ctx, wanted)
		if err != nil {
			return err
		}
		if !same {
			f.stale = append(f.stale, wanted)
		}
	}
	if len(f.had) > 0 && !slices.Contains(f.had, nodeName) && !r.Force {
		return config.BadSetup("-out: %s has files that setup did not write; name another -out, or give -force", f.path)
	}
	for _, name := range f.had {
		isWanted := slices.ContainsFunc(f.files, func(wanted file) bool { return wanted.name == name })
		isOfSecretID := f.node.AppRole != "" && (name == secretIDName || strings.HasPrefix(name, pendingPrefix))
		if isOwnFile(name) && !isWanted && !isOfSecretID {
			f.spare = append(f.spare, name)
		}
	}
	if f.node.AppRole == "" {
		return nil
	}
	return r.examineSecretID(ctx, f)
}

// stepsFor shows a folder that gets a secret ID as just that.
func (r *run) stepsFor(f *folder) (steps []*step) {
	write := &step{do: func(ctx context.Context) error { return r.fill(ctx, f) }}
	if f.node.AppRole != "" {
		write.needs = []capability{may(appRolePath(f.node)+"/role-id", "read")}
	}
	switch {
	case f.makes:
		write.Change = setup.Change{Action: setup.Create, Kind: "secret-id", Name: f.node.Name, Detail: "in " + f.path}
		write.needs = append(write.needs, may(appRolePath(f.node)+"/secret-id", "update"))
		return []*step{write}
	case f.had == nil:
		write.Change = setup.Change{Action: setup.Create, Kind: "folder", Name: f.path}
		steps = append(steps, write)
	case f.isOpen || len(f.stale)+len(f.spare) > 0:
		names := slices.Clone(f.spare)
		for _, stale := range f.stale {
			names = append(names, stale.name)
		}
		detail := cmp.Or(strings.Join(names, ", "), "its mode")
		write.Change = setup.Change{Action: setup.Update, Kind: "folder", Name: f.path, Detail: detail}
		steps = append(steps, write)
	}
	if f.isAway && len(steps) > 0 {
		steps = append(steps, &step{Change: setup.Change{
			Action: setup.Leave, Kind: "secret-id", Name: f.node.Name,
			Detail: f.path + " has none, so it serves only a node that has its own already",
		}})
	}
	if f.isRefused {
		steps = append(steps, &step{Change: setup.Change{
			Action: setup.Leave, Kind: "secret-id", Name: f.node.Name,
			Detail: "the one in " + f.path + " will not do, and the role has another; " +
				"give -new-secret-id to make a second",
		}})
	}
	return steps
}

func (r *run) fill(ctx context.Context, f *folder) error {
	if err := f.makePrivate(); err != nil {
		return cannotWrite(f.path, err)
	}
	if f.makes && slices.Contains(f.had, secretIDName) {
		// It must not lie beside a new role ID, where it would pass for good.
		f.spare = append(f.spare, secretIDName)
	}
	if err := f.removeAll(f.spare); err != nil {
		return err
	}
	for _, stale := range f.stale {
		content, err := stale.content(ctx)
		if err != nil {
			return err
		}
		if err := f.write(stale, content); err != nil {
			return err
		}
	}
	if r.Fleet.ConfigDir != "" {
		if err := os.MkdirAll(filepath.Join(f.path, teamsName), 0o700); err != nil {
			return cannotWrite(f.path, err)
		}
	}
	if !f.makes {
		return nil
	}
	return r.makeSecretID(ctx, f)
}

// planFolderRemoval takes setup's files from the folders of the nodes that are not held.
func (r *run) planFolderRemoval(held map[string]bool) (steps []*step) {
	for _, node := range r.model.Nodes {
		f := &folder{path: filepath.Join(r.Out, node.Name)}
		if r.Out == "" || held[node.Name] || f.list() != nil || !slices.Contains(f.had, nodeName) {
			continue
		}
		c := setup.Change{Action: setup.Delete, Kind: "folder", Name: f.path}
		others := slices.DeleteFunc(slices.Clone(f.had), func(name string) bool {
			return isOwnFile(name) || name == teamsName
		})
		if len(others) > 0 {
			c.Action, c.Detail = setup.Update, "setup's files go, and it stays for "+problem.Some(others)
		}
		// The node's name goes last, since it marks the folder as setup's.
		own := slices.DeleteFunc(f.had, func(name string) bool { return !isOwnFile(name) || name == nodeName })
		steps = append(steps, &step{
			Change: c,
			do: func(context.Context) error {
				if err := f.removeAll(append(own, nodeName)); err != nil {
					return err
				}
				_, _ = os.Remove(filepath.Join(f.path, teamsName)), os.Remove(f.path) // they stay if more is in them
				return nil
			},
		})
	}
	return steps
}
