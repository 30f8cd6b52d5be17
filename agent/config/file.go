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

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/gohcl"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	hcljson "github.com/hashicorp/hcl/v2/json"

	"regkeep/tokens/textfile"
)

const maxFileSize = 1 << 20

// readFile parses the configuration file and checks the form of every value,
// whichever command it is for.
func readFile(path string) (origins, error) {
	src, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, fmt.Errorf("-config: %w; name a readable HCL or JSON file (`regkeep init config` prints one)", err)
	}
	// Taken for "all defaults", a file caught while it is being rewritten would
	// drop dry_run and exclude.
	trimmed := bytes.TrimSpace(src)
	if len(trimmed) == 0 {
		return nil, fmt.Errorf("-config: %s is empty; put the settings in it, or leave -config out", path)
	}
	var file *hcl.File
	var diags hcl.Diagnostics
	if bytes.HasPrefix(trimmed, []byte("{")) || strings.EqualFold(filepath.Ext(path), ".json") {
		file, diags = hcljson.Parse(src, path)
	} else {
		file, diags = hclsyntax.ParseConfig(src, path, hcl.InitialPos)
	}
	if diags.HasErrors() {
		return nil, syntaxError(path, diags)
	}
	if body, ok := file.Body.(*hclsyntax.Body); ok && len(body.Blocks) > 0 {
		block := body.Blocks[0]
		return nil, fmt.Errorf("%s:%d: unexpected block %q; settings are flat, such as consul_addr = \"127.0.0.1:8500\"", path, block.TypeRange.Start.Line, block.Type)
	}
	attrs, diags := file.Body.JustAttributes()
	if diags.HasErrors() {
		return nil, syntaxError(path, diags)
	}

	rows, found := table(defaults()), origins{}
	inOrder := func(a, b *hcl.Attribute) int { return cmp.Compare(a.Range.Start.Byte, b.Range.Start.Byte) }
	for _, attr := range slices.SortedFunc(maps.Values(attrs), inOrder) {
		at := fmt.Sprintf("%s:%d", path, attr.NameRange.Start.Line)
		i := slices.IndexFunc(rows, func(row setting) bool { return row.key() == attr.Name })
		if i < 0 {
			return nil, fmt.Errorf("%s: unknown key %q; %s", at, attr.Name, suggest(attr.Name, rows))
		}
		g := given{level: fromFile, where: at + ": " + attr.Name}
		if g.values, err = decode(attr.Expr, rows[i].value); err != nil {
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
	if len(expr.Variables()) > 0 {
		if _, diags := expr.Value(nil); diags.HasErrors() {
			return nil, errors.New("put the value in double quotes, and write $${ for a literal ${")
		}
	}
	var one *string
	if !gohcl.DecodeExpression(expr, nil, &one).HasErrors() {
		if one == nil {
			return nil, nil
		}
		return []string{*one}, nil
	}
	if _, isList := v.(list); !isList {
		return nil, errors.New("give one string, number, true or false")
	}
	var many []string
	if gohcl.DecodeExpression(expr, nil, &many).HasErrors() {
		return nil, errors.New(`give a list of strings, such as ["_nomad-*"]`)
	}
	return many, nil
}

// syntaxError leaves out HCL's details when they quote the file, which may be
// a token file named by mistake.
func syntaxError(path string, diags hcl.Diagnostics) error {
	d := diags[0]
	if d.Subject != nil {
		path = fmt.Sprintf("%s:%d", path, d.Subject.Start.Line)
	}
	if d.Summary == "Invalid JSON keyword" {
		d.Detail = "Put strings in double quotes."
	}
	return fmt.Errorf("%s: %s: %s", path, d.Summary, strings.TrimSuffix(strings.Join(strings.Fields(d.Detail), " "), "."))
}

// suggest is the next step after an unknown key.
func suggest(key string, rows []setting) string {
	key = strings.ToLower(strings.ReplaceAll(key, "-", "_"))
	// A part of a key, as in "token" or "data_dir", counts as a near miss.
	best, nearest := "", max(2, len(key)/3)+1
	for _, row := range rows {
		d := distance(key, row.key())
		if strings.HasSuffix(row.key(), "_"+key) || strings.HasPrefix(row.key(), key+"_") {
			d = min(d, 2)
		}
		if d < nearest {
			best, nearest = row.key(), d
		}
	}
	if best == "" {
		return "the keys are the flags of `regkeep agent -h`, with underscores"
	}
	return fmt.Sprintf("did you mean %q?", best)
}

// distance is the number of edits that turn a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
