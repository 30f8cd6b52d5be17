package node

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"path"
	"regexp"
	"strings"

	"regkeep/agent/config"
	"regkeep/agent/setup"
	"regkeep/tokens/secret"
)

// planCredentials copies from -from the files that the settings name.
func (p *planner) planCredentials(context.Context) error {
	login := p.settings.Vault.Login
	credentials := [][2]string{{"role-id", login.RoleIDFile}, {"secret-id", login.SecretIDFile}}
	for _, t := range p.settings.Tokens() {
		if t.Kind != nil && !t.Leased() {
			credentials = append(credentials, [2]string{t.Name + ".token", t.Args[0]})
		}
	}
	for _, pair := range credentials {
		if err := p.planCredential(pair[0], pair[1]); err != nil {
			return err
		}
	}
	return nil
}

func (p *planner) planCredential(source, name string) error {
	if name == "" {
		return nil
	}
	p.wanted[name] = true
	given, err := p.readFrom(source)
	if err != nil {
		return err
	}
	if given != nil {
		if err := p.checkCredential(source, given); err != nil {
			return err
		}
		content := file{Text: given.Text, access: p.user.owning(0o600)}
		_, err := p.put(want{path: name, kind: kindCredential, file: content, affects: []string{dueTokens}})
		return err
	}
	// Whatever else writes the file may do so in a way that setup does not follow, as by a link.
	switch have, err := p.read(name); {
	case err != nil || !isBlank(have):
	case p.isImage() && p.From == "":
		p.note("The image has no %s. Put it on each machine before regkeep starts.", name)
	default:
		p.lacking = append(p.lacking, setup.Change{Action: setup.Leave, Kind: kindCredential, Name: name,
			Detail: "it is missing or empty, so nothing is changed; give -from a directory with " + source +
				", from regkeep setup servers -out"})
	}
	return nil
}

func isBlank(f *file) bool { return f == nil || len(bytes.TrimSpace(f.Text)) == 0 }

// checkCredential refuses a file of -from that is damaged, or that may be another node's.
func (p *planner) checkCredential(source string, given *file) error {
	const again = "copy the whole directory again, as regkeep setup servers -out wrote it"
	token, damage := secret.Parse(string(given.Text))
	if damage != nil || isCutShort(token.Reveal()) {
		return config.BadSetup("%s cannot be used: %w; %s", path.Join(p.From, source),
			cmp.Or(damage, errors.New("it is cut short")), again)
	}
	owner, err := p.readFrom(fromNodeName)
	if err == nil && isBlank(owner) && (p.settings.UsesNode() || p.settings.Consul.NodeName != "") {
		return config.BadSetup("%s does not say whose credentials it has, since its file %s is missing or empty; %s",
			p.From, fromNodeName, again)
	}
	return err
}

var (
	hexDigit = regexp.MustCompile(`[0-9a-f]`)
	// A token of Vault's has at least 24 characters after its prefix.
	startOfVaultToken = regexp.MustCompile(`^(h|hv|hvs|s|(hvs|s)\.[\w-]{0,23})$`)
)

// isCutShort reports whether a credential is only the start of one that Consul or Vault makes: a UUID, or a
// wrapping token. No server can be asked here, and an ID that an operator has chosen may have any other form.
func isCutShort(text string) bool {
	const uuid = "00000000-0000-0000-0000-000000000000"
	if strings.HasPrefix(text, "hvs.CAESI") {
		// A signed token has a version and a signature, and then the length of the rest.
		const head = 38
		raw, _ := base64.RawURLEncoding.DecodeString(text[len("hvs."):]) // it returns what it could decode
		return len(raw) < head || len(raw) < head+int(raw[head-1])
	}
	return startOfVaultToken.MatchString(text) ||
		len(text) < len(uuid) && strings.HasPrefix(uuid, hexDigit.ReplaceAllString(text, "0"))
}
