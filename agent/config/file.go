package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agext/levenshtein"
	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	hcljson "github.com/hashicorp/hcl/v2/json"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
)

// parseBody returns the keys and blocks of the configuration file, whatever they are.
// With an error it returns the keys that it could still read.
func parseBody(path string, src []byte) (hcl.Attributes, hcl.Blocks, error) {
	// Taken for "all defaults", a file caught while it is being rewritten would
	// drop dry_run and exclude.
	trimmed := bytes.TrimSpace(src)
	if len(trimmed) == 0 {
		return nil, nil, fmt.Errorf(
			"%s is empty, as if it were being written; put the settings or a comment in it", path)
	}
	if bytes.HasPrefix(trimmed, []byte("{")) || strings.EqualFold(filepath.Ext(path), ".json") {
		return parseJSON(path, src)
	}
	return parseHCL(path, src)
}

// parseHCL returns a file's flat settings and its token blocks.
// It gives the parser only a file that is within the limits.
func parseHCL(path string, src []byte) (hcl.Attributes, hcl.Blocks, error) {
	if line, err := measureHCL(src); err != nil {
		return nil, nil, fmt.Errorf("%s:%d: %w", path, line, err)
	}
	file, diags := hclsyntax.ParseConfig(src, path, hcl.InitialPos)
	native := file.Body.(*hclsyntax.Body)
	attrs := hcl.Attributes{}
	for name, attr := range native.Attributes {
		attrs[name] = attr.AsHCLAttribute()
	}
	if diags.HasErrors() {
		return attrs, nil, syntaxError(path, diags)
	}
	var blocks hcl.Blocks
	for _, b := range native.Blocks {
		at := fmt.Sprintf("%s:%d", path, b.TypeRange.Start.Line)
		switch {
		case b.Type != blockType:
			return attrs, nil, fmt.Errorf(`%s: unexpected block %.80q; settings are flat, such as consul_addr = "127.0.0.1:8500", but for token "NAME" { ... }`, at, b.Type)
		case len(b.Labels) != 1:
			return attrs, nil, fmt.Errorf(`%s: a token block has one name; write token "NAME" { ... }`, at)
		case len(b.Body.Blocks) > 0:
			return attrs, nil, fmt.Errorf("%s:%d: unexpected block %.80q; a token block holds keys only, so close it with } first",
				path, b.Body.Blocks[0].TypeRange.Start.Line, b.Body.Blocks[0].Type)
		}
		blocks = append(blocks, b.AsHCLBlock())
	}
	return attrs, blocks, nil
}

// parseJSON is parseHCL for JSON.
func parseJSON(path string, src []byte) (hcl.Attributes, hcl.Blocks, error) {
	if line, err := measureJSON(src); err != nil {
		return nil, nil, fmt.Errorf("%s:%d: %w", path, line, err)
	}
	file, diags := hcljson.Parse(src, path)
	if diags.HasErrors() {
		return nil, nil, syntaxError(path, diags)
	}
	schema := &hcl.BodySchema{Blocks: []hcl.BlockHeaderSchema{{Type: blockType, LabelNames: []string{"name"}}}}
	content, rest, diags := file.Body.PartialContent(schema)
	attrs, restDiags := rest.JustAttributes()
	switch {
	case restDiags.HasErrors():
		return nil, nil, syntaxError(path, restDiags)
	case diags.HasErrors():
		return attrs, nil, fmt.Errorf(`%w; write "token": {"NAME": {"token_file": ...}}`, syntaxError(path, diags))
	}
	return attrs, content.Blocks, nil
}

// parseFile parses one file and checks the form of every value, whichever command it is for.
// It returns the file's keys, and its blocks after those of the earlier files.
func parseFile(file File, earlier []*block) (origins, []*block, error) {
	path := file.Path
	attrs, parsed, err := parseBody(path, []byte(file.Text.Reveal()))
	if err != nil {
		return nil, nil, err
	}
	flat, err := readKeys(path, attrs, table(defaults()), "")
	if err != nil {
		return nil, nil, err
	}
	blocks, err := readBlocks(path, parsed, earlier)
	return flat, blocks, err
}

// readKeys reads the flat settings, or those in the block of a named token.
func readKeys(path string, attrs hcl.Attributes, rows []setting, token string) (origins, error) {
	found := origins{}
	inOrder := func(a, b *hcl.Attribute) int { return cmp.Compare(a.Range.Start.Byte, b.Range.Start.Byte) }
	for _, attr := range slices.SortedFunc(maps.Values(attrs), inOrder) {
		at := fmt.Sprintf("%s:%d", path, attr.NameRange.Start.Line)
		if token != "" {
			at += fmt.Sprintf(": token %q", token)
		}
		i := slices.IndexFunc(rows, func(row setting) bool { return row.key() == attr.Name })
		if i < 0 {
			key := fmt.Sprintf("%.80s", attr.Name)
			return nil, fmt.Errorf("%s: unknown key %q; %s", at, key, suggest(key, rows, token != ""))
		}
		values, err := decode(attr.Expr, rows[i].value)
		g := given{level: fromFile, where: at + ": " + attr.Name, values: values}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", g.where, err)
		}
		if err := rows[i].apply(g); err != nil {
			return nil, err
		}
		if len(g.values) > 0 {
			found[rows[i].name] = g
		}
	}
	return found, nil
}

// decode returns an attribute as a flag's arguments; null gives none.
func decode(expr hcl.Expression, v value) ([]string, error) {
	// In JSON a string is never a template, so there is nothing to compute.
	if native, ok := expr.(hclsyntax.Expression); ok {
		if len(native.Variables()) > 0 {
			return nil, errors.New("put the value in double quotes, and write $${ for a literal ${")
		}
		if err := measureValue(native); err != nil {
			return nil, err
		}
	}
	many, isList := v.(interface{ example() string })
	wrong := errors.New("give one string, number, true or false")
	if isList {
		wrong = fmt.Errorf("give a list of strings, such as [%q]", many.example())
	}
	whole, diags := expr.Value(nil)
	switch {
	case diags.HasErrors():
		return nil, wrong
	case whole.IsNull():
		return nil, nil
	}
	// Item by item, because the time to convert a whole list grows with the square of its length.
	items := []cty.Value{whole}
	if isList && (whole.Type().IsTupleType() || whole.Type().IsListType()) {
		items = whole.AsValueSlice()
	}
	var args []string
	for _, item := range items {
		arg, err := convert.Convert(item, cty.String)
		if err != nil || arg.IsNull() || !arg.IsKnown() {
			return nil, wrong
		}
		args = append(args, arg.AsString())
	}
	return args, nil
}

// syntaxError puts the first of the diagnostics on one line.
func syntaxError(path string, diags hcl.Diagnostics) error {
	d := diags[0]
	if d.Subject != nil {
		path = fmt.Sprintf("%s:%d", path, d.Subject.Start.Line)
	}
	return fmt.Errorf("%s: %s: %.400s", path, d.Summary, strings.TrimSuffix(strings.Join(strings.Fields(d.Detail), " "), "."))
}

// suggest is the next step after an unknown key.
func suggest(key string, rows []setting, inBlock bool) string {
	key = strings.ToLower(asKey(key))
	// A part of a key, as in "token" or "data_dir", counts as a near miss.
	best, nearest := "", max(2, len(key)/3)+1
	for _, row := range rows {
		d := levenshtein.Distance(key, row.key(), nil)
		if strings.HasSuffix(row.key(), "_"+key) || strings.HasPrefix(row.key(), key+"_") {
			d = min(d, 2)
		}
		if d < nearest {
			best, nearest = row.key(), d
		}
	}
	isFlat := slices.ContainsFunc(table(defaults()), func(row setting) bool { return row.key() == key })
	switch {
	case inBlock && isFlat && nearest > 0 && key != "adopt":
		return "it is not a key of one token, so move it out of the block"
	case best != "":
		return fmt.Sprintf("did you mean %q?", best)
	case inBlock:
		var keys []string
		for _, row := range rows {
			keys = append(keys, row.key())
		}
		return "a token block takes " + strings.Join(keys, ", ")
	}
	return "the keys are the flags of `regkeep agent -h`, with underscores"
}
