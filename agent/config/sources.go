package config

import (
	"fmt"
	"slices"
	"strings"

	"regkeep/tokens"
)

// sourceKeys lists the keys of every kind of source, tied to the Args of an Origin for each kind.
func sourceKeys(name string) (rows []setting, sources []tokens.Origin) {
	for _, kind := range tokens.SourceKinds() {
		args := make([]string, len(kind.Keys))
		for i, key := range kind.Keys {
			row := setting{key.Name, text{&args[i]}, online, "", strings.ReplaceAll(key.Help, "{name}", name)}
			if key.IsFile && kind.Issuer != tokens.NoIssuer {
				row.value = path{text{&args[i]}, readByMany}
			} else if key.IsFile {
				row.value = file(&args[i])
			}
			if key.Name == tokenFile {
				row.commands = readers
			}
			rows = append(rows, row)
		}
		sources = append(sources, tokens.Origin{Kind: kind, Args: args})
	}
	return rows, sources
}

// chooseSource takes the one kind of source whose keys are given. Only flat settings may have none.
func (b *block) chooseSource() error {
	var choices []string
	for _, source := range b.sources {
		keys := source.Kind.Keys
		choices = append(choices, asKey(keys[0].Name))
		first := slices.IndexFunc(source.Args, func(arg string) bool { return arg != "" })
		switch missing := slices.Index(source.Args, ""); {
		case first < 0:
			continue
		case missing >= 0:
			return b.from.errorf(keys[first].Name, "it needs %s too; name %s",
				asKey(keys[missing].Name), keys[missing].What)
		case b.Kind != nil:
			return alternatives(b.from[b.Kind.Keys[0].Name], b.from[keys[0].Name])
		}
		b.Origin = source
	}
	if last := len(choices) - 1; b.Kind == nil && b.where != "" {
		return fmt.Errorf("%s: it has no source; give it %s or %s",
			b.where, strings.Join(choices[:last], ", "), choices[last])
	}
	for i, arg := range b.Args {
		key := b.Kind.Keys[i]
		if key.Check != nil && key.Check(arg) != nil {
			return b.from.errorf(key.Name, "%q %w", withoutAuth(arg), key.Check(arg))
		}
	}
	return nil
}
