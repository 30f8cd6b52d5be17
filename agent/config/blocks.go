package config

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"regkeep/registry"
	"regkeep/tokens"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
)

const (
	blockType = "token"
	maxBlocks = 200
)

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)

// block is a named token, and where its settings came from.
type block struct {
	Token
	where string // for messages: the file, the line and the name; empty for flat settings
	from  origins
	keys  []setting // tied to Token and to sources
	// sources has the values of every kind's keys, until one kind is chosen.
	sources []tokens.Origin
}

func newBlock(name, where string) *block {
	b := &block{Token: Token{Name: name}, where: where, from: origins{}}
	b.keys, b.sources = sourceKeys(name)
	b.keys = slices.Concat(b.keys, b.useKeys(), b.scheduleKeys(), b.blockOnlyKeys())
	return b
}

// splitBody returns a file's flat settings and its token blocks.
func splitBody(path string, body hcl.Body) (hcl.Attributes, hcl.Blocks, error) {
	native, isNative := body.(*hclsyntax.Body)
	if !isNative {
		return splitJSON(path, body)
	}
	var blocks hcl.Blocks
	for _, b := range native.Blocks {
		at := fmt.Sprintf("%s:%d", path, b.TypeRange.Start.Line)
		switch {
		case b.Type != blockType:
			return nil, nil, fmt.Errorf(`%s: unexpected block %.80q; settings are flat, such as consul_addr = "127.0.0.1:8500", but for token "NAME" { ... }`, at, b.Type)
		case len(b.Labels) != 1:
			return nil, nil, fmt.Errorf(`%s: a token block has one name; write token "NAME" { ... }`, at)
		case len(b.Body.Blocks) > 0:
			return nil, nil, fmt.Errorf("%s:%d: unexpected block %.80q; a token block holds keys only, so close it with } first",
				path, b.Body.Blocks[0].TypeRange.Start.Line, b.Body.Blocks[0].Type)
		}
		blocks = append(blocks, b.AsHCLBlock())
	}
	attrs := hcl.Attributes{}
	for name, attr := range native.Attributes {
		attrs[name] = attr.AsHCLAttribute()
	}
	return attrs, blocks, nil
}

func splitJSON(path string, body hcl.Body) (hcl.Attributes, hcl.Blocks, error) {
	content, rest, diags := body.PartialContent(&hcl.BodySchema{Blocks: []hcl.BlockHeaderSchema{{Type: blockType, LabelNames: []string{"name"}}}})
	attrs, restDiags := rest.JustAttributes()
	switch {
	case restDiags.HasErrors():
		return nil, nil, syntaxError(path, restDiags)
	case diags.HasErrors():
		return nil, nil, fmt.Errorf(`%w; write "token": {"NAME": {"token_file": ...}}`, syntaxError(path, diags))
	}
	return attrs, content.Blocks, nil
}

// readBlocks checks the name of each block and the form of its values.
func readBlocks(path string, parsed hcl.Blocks) (blocks []*block, err error) {
	for _, b := range parsed {
		name := b.Labels[0]
		next := newBlock(name, fmt.Sprintf("%s:%d: token %.80q", path, b.LabelRanges[0].Start.Line, name))
		if err := checkName(name, blocks); err != nil {
			return nil, fmt.Errorf("%s: %w", next.where, err)
		}
		attrs, diags := b.Body.JustAttributes()
		if diags.HasErrors() {
			return nil, syntaxError(path, diags)
		}
		next.from, err = readKeys(path, attrs, newBlock(name, "").keys, name)
		if err != nil {
			return nil, err
		}
		blocks = append(blocks, next)
	}
	return blocks, nil
}

func checkName(name string, earlier []*block) error {
	lower := strings.ToLower(name)
	switch same := slices.IndexFunc(earlier, func(b *block) bool { return strings.EqualFold(b.Name, name) }); {
	case len(earlier) == maxBlocks:
		return fmt.Errorf("more than the limit of %d token blocks; let several services share a token", maxBlocks)
	case !validName.MatchString(name):
		return fmt.Errorf("this is not a name; give up to 64 letters, digits and . _ -, such as %q", "payments")
	case same >= 0:
		return fmt.Errorf("the name is taken by %s; merge the two, or give this one another name", earlier[same].where)
	case lower != name && (lower == registry.RegistrationRole || lower == registry.CleanupRole):
		return fmt.Errorf("write %q in lower case, or choose another name", lower)
	}
	return nil
}

// apply gives the token the values that a command takes, and its source.
func (b *block) apply(schedule Schedule, command Command) error {
	b.Schedule = schedule
	for _, row := range b.keys {
		if !row.takenBy(command) {
			continue
		}
		if err := row.apply(b.from[row.name]); err != nil {
			return err
		}
	}
	return b.chooseSource()
}
