package terraform

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/hcl/v2"
	"github.com/hashicorp/hcl/v2/hclsyntax"
	"github.com/hashicorp/hcl/v2/hclwrite"
	"github.com/zclconf/go-cty/cty"
)

// block sets arguments. It leaves out each one whose value is empty, so that the provider's default holds.
type block struct{ *hclwrite.Body }

func (b block) nested(kind string, labels ...string) block {
	return block{b.AppendNewBlock(kind, labels).Body()}
}

func (b block) text(name, value string) {
	if value != "" {
		b.SetAttributeValue(name, cty.StringVal(value))
	}
}

func (b block) texts(name string, values ...string) {
	var items []hclwrite.Tokens
	for _, value := range values {
		items = append(items, quoted(value))
	}
	b.list(name, items...)
}

func (b block) list(name string, items ...hclwrite.Tokens) {
	if len(items) > 0 {
		b.SetAttributeRaw(name, hclwrite.TokensForTuple(items))
	}
}

func (b block) seconds(name string, d time.Duration) {
	if d > 0 {
		b.SetAttributeValue(name, cty.NumberIntVal(int64(d/time.Second)))
	}
}

// lines writes a text as it looks, so that a reviewer can read a policy. Its last line ends with a line break.
func (b block) lines(name, value string) {
	const end = "END"
	if !strings.HasSuffix(value, "\n") || endOfLines.MatchString(value) {
		b.text(name, value)
		return
	}
	b.SetAttributeRaw(name, hclwrite.Tokens{
		{Type: hclsyntax.TokenOHeredoc, Bytes: []byte("<<" + end + "\n")},
		{Type: hclsyntax.TokenStringLit, Bytes: []byte(strings.NewReplacer("${", "$${", "%{", "%%{").Replace(value))},
		{Type: hclsyntax.TokenCHeredoc, Bytes: []byte(end)},
	})
}

var endOfLines = regexp.MustCompile(`(?m)^\s*END\s*$`)

func (b block) comment(text string) {
	for line := range strings.Lines(text) {
		b.AppendUnstructuredTokens(hclwrite.Tokens{
			{Type: hclsyntax.TokenComment, Bytes: []byte(strings.TrimSpace("# "+line) + "\n")},
		})
	}
}

func quoted(value string) hclwrite.Tokens { return hclwrite.TokensForValue(cty.StringVal(value)) }

// mapping quotes its keys too, since a bare "for" would begin a loop.
func mapping(values map[string]string) hclwrite.Tokens {
	var pairs []hclwrite.ObjectAttrTokens
	for _, key := range slices.Sorted(maps.Keys(values)) {
		pairs = append(pairs, hclwrite.ObjectAttrTokens{Name: quoted(key), Value: quoted(values[key])})
	}
	return hclwrite.TokensForObject(pairs)
}

// address names a resource, a data source or a variable, as in ["data", "consul_acl_policy", "web"].
type address []string

// get refers to the thing itself, or to one of its attributes.
func (a address) get(attributes ...string) hclwrite.Tokens {
	path := hcl.Traversal{hcl.TraverseRoot{Name: a[0]}}
	for _, name := range append(a[1:len(a):len(a)], attributes...) {
		path = append(path, hcl.TraverseAttr{Name: name})
	}
	return hclwrite.TokensForTraversal(path)
}

var notInLabels = regexp.MustCompile(`[^A-Za-z0-9_-]`)

// label turns an object's name into a resource's. It depends on nothing else, since Terraform replaces a resource
// whose label changes. A slash becomes an underscore, and a name that is altered in any other way, or could be
// taken for one that is, gets a hash.
func label(name string) string {
	plain := notInLabels.ReplaceAllString(name, "_")
	if strings.ReplaceAll(plain, "_", "/") == name && hclsyntax.ValidIdentifier(plain) && plain[0] != '_' {
		return plain
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("_%s_%x", plain, sum[:4])
}
