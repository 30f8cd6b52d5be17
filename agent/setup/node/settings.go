package node

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/gateway"
	"regkeep/tokens/secret"
)

// The names in a node's directory from regkeep setup servers.
const (
	fromSettings = "regkeep.hcl"
	fromDir      = "config.d"
	fromNodeName = "node-name"
)

// readFrom returns nil for a file that -from lacks.
func (p *planner) readFrom(name string) (*file, error) {
	if p.From == "" {
		return nil, nil
	}
	found, err := newTree(p.From, p.FromUser).read(name)
	if found != nil && found.shared {
		return nil, fmt.Errorf("another user can write %s, and it says what root is to do; "+
			"let only root or you write it and its directory", path.Join(p.From, name))
	}
	return found, err
}

// nodeName returns the name that Consul's configuration gives the node, or "" if Consul takes the host name.
func (p *planner) nodeName() (string, error) {
	if given := p.consul.flag("node"); len(given) > 0 {
		return given[len(given)-1], nil
	}
	consul, err := p.readConfiguration(p.consul, "")
	return consul.last("node_name").text(), err
}

// planSettings copies the settings from -from.
func (p *planner) planSettings(ctx context.Context) error {
	if p.From == "" {
		return nil
	}
	given, err := p.describeFrom()
	if err != nil {
		return config.BadSetup("-from %s: %w", p.From, err)
	}
	packaged, err := p.Documents.Print("config", "-token-file", "/etc/regkeep/consul-token")
	if err != nil {
		return err
	}
	// They may hold a password.
	readable := access{rootsOwn(0).UID, p.user.gid, 0o640}
	for i, f := range given.Files() {
		w := want{path: f.Path, kind: kindSettings, file: file{Text: []byte(f.Text.Reveal()), access: readable}}
		if i == 0 {
			w.untouched = packaged
			w.Text, err = p.pinName(given, w.Text)
			if err == nil {
				w.Text, err = p.addMesh(ctx, given, w.Text)
			}
			if err != nil {
				return err
			}
		}
		had, err := p.read(w.path)
		if err != nil {
			return err
		}
		inForce, err := p.put(w)
		if err != nil {
			return err
		}
		isMeshAdded := namesMesh.Match(w.Text) && !namesMesh.MatchString(f.Text.Reveal())
		hadMesh := had != nil && namesMesh.Match(had.Text)
		if inForce && isMeshAdded && !hadMesh {
			p.note("Consul has an xDS port, so setup adds gateway_grpc = %q to %s.", meshSocket, w.path)
		}
		if i == 0 && !inForce {
			return nil // the node's own settings stay, and so their config_dir
		}
	}
	if given.ConfigDir != "" {
		if err := p.makeDir(given.ConfigDir, rootsOwn(0o755)); err != nil {
			return err
		}
	}
	_, err = p.undoAll(func(name string, entry made) bool { return entry.Kind == kindSettings && !p.wanted[name] })
	return err
}

// describeFrom reads the settings of -from as if they were in their places.
func (p *planner) describeFrom() (*config.Settings, error) {
	if found, err := p.readFrom(fromSettings); found == nil {
		return nil, cmp.Or(err, fmt.Errorf("it has no %s; give one node's folder, such as %s, "+
			"which regkeep setup servers -out writes", fromSettings, path.Join(p.From, "NODE")))
	}
	read := func(name string) ([]byte, error) {
		if name == p.Config {
			return p.textOfFrom(fromSettings)
		}
		return p.textOfFrom(path.Join(fromDir, path.Base(name)))
	}
	list := func(string) ([]string, error) {
		dir, err := newTree(p.From, p.FromUser).readDir(fromDir)
		if dir == nil {
			return nil, err
		}
		return dir.names, err
	}
	return config.DescribeFiles(p.Config, "", read, list)
}

func (p *planner) textOfFrom(name string) ([]byte, error) {
	found, err := p.readFrom(name)
	if found == nil {
		return nil, cmp.Or(err, fmt.Errorf("it has no %s", name))
	}
	return found.Text, nil
}

func isJSON(text []byte) bool { return bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) }

// pinName adds node_name to a fleet's settings on a node that Consul does not call by its host name.
func (p *planner) pinName(given *config.Settings, text []byte) ([]byte, error) {
	name, err := p.nodeName()
	needed := given.UsesNode() && given.Consul.NodeName == "" && name != "" && name != p.HostName
	if err != nil || !needed || isJSON(text) {
		return text, err
	}
	if err := config.CheckNodeName(name); err != nil {
		return nil, err
	}
	const addition = "\n# Added by regkeep setup node, from Consul's configuration.\nnode_name = %q\n"
	return fmt.Appendf(bytes.Clone(text), addition, name), nil
}

// describeSettings reads the node's settings as they will be after the steps so far.
func (p *planner) describeSettings() (*config.Settings, error) {
	read := func(name string) ([]byte, error) {
		found, err := p.readRoots(name)
		if found == nil {
			return nil, cmp.Or(err, fmt.Errorf("%s: %w", name, fs.ErrNotExist))
		}
		return found.Text, nil
	}
	list := func(dir string) (names []string, err error) {
		paths, err := p.list(dir)
		for _, name := range paths {
			names = append(names, path.Base(name))
		}
		return names, err
	}
	return config.DescribeFiles(p.Config, "", read, list)
}

// loadSettings reads the settings that will be in force.
func (p *planner) loadSettings(context.Context) error {
	described, err := p.describeSettings()
	if err != nil {
		return config.BadSetup("%w", err)
	}
	name, err := p.checkName(described)
	if err != nil {
		return config.BadSetup("%w", err)
	}
	p.settings, err = described.Checked(name)
	if err != nil {
		return config.BadSetup("%w", err)
	}
	return nil
}

// checkName returns the name that regkeep will take for the node, if that is Consul's and that of -from.
func (p *planner) checkName(s *config.Settings) (string, error) {
	inConsul, err := p.nodeName()
	if err != nil {
		return "", err
	}
	given, err := p.readFrom(fromNodeName)
	if err != nil {
		return "", err
	}
	inFrom := strings.TrimSpace(string(cmp.Or(given, &file{}).Text))
	node := cmp.Or(inConsul, p.HostName, inFrom)
	inSettings := cmp.Or(s.Consul.NodeName, p.HostName, node)
	switch {
	case inFrom != "" && inFrom != node:
		return "", fmt.Errorf("%s is for the node %q, and Consul calls this one %q; give this node's directory",
			p.From, inFrom, node)
	case node != "" && inSettings != node && (s.UsesNode() || s.Consul.NodeName != ""):
		return "", fmt.Errorf("this node is %q to Consul, and would be %q to regkeep; set node_name in %s",
			node, inSettings, p.Config)
	case inSettings == "" && s.UsesNode():
		return nameInImage(s)
	}
	return inSettings, nil
}

// nameInImage returns a stand-in for the name of an image's node, if no file depends on it.
func nameInImage(s *config.Settings) (string, error) {
	paths := []string{s.StateDir, s.AgentTokensFile, s.Gateway, s.GatewayGRPC}
	for _, t := range s.Tokens() {
		paths = append(paths, t.TokenSink, t.ServicesDir, t.GatewayKeyFile)
	}
	if config.HasNode(strings.Join(paths, " ")) {
		return "", errors.New("a path in the settings has {node}, and the image has no name; " +
			"give -from, or set node_name")
	}
	return "node", nil
}

// settingsDigest changes with any file of the settings.
func (p *planner) settingsDigest() string {
	var all []byte
	for _, f := range p.settings.Files() {
		all = fmt.Appendf(all, "%s %s\n", f.Path, f.Text.Fingerprint())
	}
	return digest(all)
}

// planKeys makes each gateway key that is missing. A key that is there is never replaced.
func (p *planner) planKeys(context.Context) error {
	for _, t := range p.settings.Tokens() {
		name := t.GatewayKeyFile
		if name == "" {
			continue
		}
		p.wanted[name] = true
		have, err := p.read(name)
		if err != nil {
			return err
		}
		fresh := &file{Text: []byte(rand.Text() + rand.Text() + "\n")}
		content := file{Text: cmp.Or(have, fresh).Text, access: p.user.owning(0o600)}
		if have != nil && !p.record.Files[name].wrote(have) {
			continue
		}
		if _, err := p.put(want{path: name, kind: kindKey, file: content, affects: []string{dueTokens}}); err != nil {
			return err
		}
	}
	return nil
}

// readGatewayKeys returns the keys of a token, the newest last.
func (p *planner) readGatewayKeys(t config.Token) ([]secret.Token, error) {
	found, err := p.read(t.GatewayKeyFile)
	if err != nil {
		return nil, err
	}
	return gateway.ParseKeys(t.GatewayKeyFile, cmp.Or(found, &file{}).Text)
}
