package consulconf

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/hcl"
	"github.com/hashicorp/hcl/hcl/ast"
	"github.com/hashicorp/hcl/hcl/token"

	"regkeep/registry"
	"regkeep/tokens/secret"
)

// Key is one value in a configuration file of Consul or Nomad.
type Key struct {
	// Path has the keys that lead to it, in lower case and joined by dots, such as acl.tokens.agent.
	Path  string
	Value secret.Token
	// Owner is the name of the outermost block around it that has one, such as a service.
	Owner string
	// IsToken is set if Consul would take the value for a Consul token.
	IsToken bool
	// Identifies is set if the value is the ID of a service or a check.
	Identifies registry.Kind
}

var errMalformed = errors.New("it is neither HCL nor JSON")

// Keys returns the values of a file in their order. Its error quotes nothing.
func Keys(text []byte) (keys []Key, err error) {
	// The parser's own message may quote a secret, and it panics on some malformed text.
	defer func() {
		if recover() != nil {
			keys, err = nil, errMalformed
		}
	}()
	file, err := hcl.ParseBytes(text)
	if err != nil {
		return nil, errMalformed
	}
	return walk(nil, "", file.Node), nil
}

func walk(path []string, owner string, node ast.Node) (keys []Key) {
	switch n := node.(type) {
	case *ast.ObjectType:
		if len(path) == 0 {
			return walk(path, owner, n.List)
		}
		return walk(path, cmp.Or(owner, nameIn(n.List)), n.List)
	case *ast.ObjectList:
		for _, item := range n.Items {
			inner := slices.Clone(path)
			for _, key := range item.Keys {
				inner = append(inner, strings.ToLower(unquoted(key.Token)))
			}
			found := walk(inner, owner, item.Val)
			if _, isValue := item.Val.(*ast.LiteralType); isValue {
				found[0].Identifies = identifies(found[0].Path, n)
			}
			keys = append(keys, found...)
		}
	case *ast.ListType:
		for _, item := range n.List {
			keys = append(keys, walk(path, owner, item)...)
		}
	case *ast.LiteralType:
		text := unquoted(n.Token)
		isToken := n.Token.Type == token.STRING && text != "" && takesToken(path)
		return []Key{{Path: strings.Join(path, "."), Value: secret.New(text), Owner: owner, IsToken: isToken}}
	}
	return keys
}

var (
	serviceID = regexp.MustCompile(`^services?\.id$`)
	checkID   = regexp.MustCompile(`^(services?\.(connect\.sidecar_?service\.)?)?checks?\.(check_?)?id$`)
)

// identifies says what the value at a path is the ID of, if anything. block is the one that it stands in.
// The name serves as the ID of a service or check that has none, unless that is inside a service.
func identifies(path string, block *ast.ObjectList) registry.Kind {
	has := func(key string) bool { return len(block.Filter(key).Items) > 0 }
	if outer, key, _ := strings.Cut(path, "."); key == "name" && !has("id") && !has("check_id") && !has("checkid") {
		path = outer + ".id"
	}
	switch {
	case serviceID.MatchString(path):
		return registry.KindService
	case checkID.MatchString(path):
		return registry.KindCheck
	}
	return ""
}

func unquoted(t token.Token) string { return strings.Trim(t.Text, `"`) }

func nameIn(block *ast.ObjectList) string {
	for _, item := range block.Filter("name").Items {
		if name, ok := item.Val.(*ast.LiteralType); ok {
			return unquoted(name.Token)
		}
	}
	return ""
}

// Without returns a file without one of its keys, whose value is a string. All else stays as it
// was written, comments too.
func Without(text []byte, key Key) ([]byte, error) {
	keys, err := Keys(text)
	if err != nil {
		return nil, err
	}
	at := slices.Index(keys, key)
	if at < 0 {
		return text, nil
	}
	want := slices.Delete(keys, at, at+1)
	// The parser gives no positions in JSON. So each place that looks like the key is cut out in turn,
	// with its line or a comma, until the rest has just the other values.
	name := regexp.QuoteMeta(key.Path[strings.LastIndexByte(key.Path, '.')+1:])
	pair := `"?(?i:` + name + `)"?\s*[=:]\s*"` + regexp.QuoteMeta(key.Value.Reveal()) + `"`
	for _, form := range []string{`(?m)^[ \t]*` + pair + `[ \t]*,?[ \t]*\r?\n`, pair + `\s*,`, `,\s*` + pair, pair} {
		pattern, err := regexp.Compile(form)
		if err != nil {
			break // the value is not UTF-8
		}
		for _, span := range pattern.FindAllIndex(text, -1) {
			rest := slices.Concat(text[:span[0]], text[span[1]:])
			got, err := Keys(rest)
			isJSON := bytes.HasPrefix(bytes.TrimSpace(rest), []byte("{"))
			if err == nil && slices.Equal(got, want) && (!isJSON || json.Valid(rest)) {
				return rest, nil
			}
		}
	}
	return nil, errors.New("it is written in a way that regkeep cannot edit")
}
