package servers

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"regkeep/agent/setup/model"
	"regkeep/tokens/problem"
)

// kind is a kind of object. Each uses only those before it, so they are made in this order and removed in the other.
type kind int

const (
	consulPolicy kind = iota
	consulRole
	consulMethod
	bindingRule
	consulToken
	engine
	engineConfig
	vaultRole
	vaultPolicy
	authMount
	authConfig
	loginRole
)

func (k kind) String() string {
	return [...]string{
		"consul-policy", "consul-role", "consul-auth-method", "consul-binding-rule", "consul-token",
		"vault-engine", "vault-engine-config", "vault-role", "vault-policy",
		"vault-auth-method", "vault-auth-config", "vault-login-role",
	}[k]
}

func (k kind) inVault() bool { return k >= engine }

// admits reports whether a node gets its tokens through objects of the kind.
func (k kind) admits() bool { return k == bindingRule || k == vaultPolicy || k == loginRole }

// ref identifies an object, whether or not it exists yet.
type ref struct {
	kind kind
	key  string
}

// object is what the settings want on a server, or what was found there. Both are described from the
// body that the server takes, so that they can be compared.
type object struct {
	ref
	label string // its name in a plan, if that is not the key
	path  string // where a wanted object is created, and where a found one is read, updated and deleted
	body  []byte
	// compared is the body without its secrets.
	compared []byte
	uses     []ref
	// flaw says why a wanted object is written even if nothing in it is seen to differ.
	flaw string

	node string // that it is for, or "" if it is shared or that is not known
	ours bool   // setup made it

	// These are known only of found objects, and only when something is to be removed.
	alive  int // counts the leases or the logins that it has given out
	issuer ref // of a token: the role that it is a lease or a login of
}

func describe[T any](id ref, path string, body T, uses ...ref) *object {
	text := encode(body)
	return &object{ref: id, path: path, body: text, compared: text, uses: uses}
}

// bodyOf is the zero value for an object that does not exist.
func bodyOf[T any](o *object) (body T) {
	if o != nil {
		_ = json.Unmarshal(o.body, &body) // describe has encoded it
	}
	return body
}

// markedBy takes the owner from a description, or from the rules of a Vault policy.
func (o *object) markedBy(text string) *object {
	o.node, o.ours = model.Marked(text)
	return o
}

func (o *object) name() string { return cmp.Or(o.label, o.key) }

func (o *object) title() string { return "the " + o.kind.String() + " " + o.name() }

// objects is a set of objects.
type objects map[ref]*object

func (set objects) add(list ...*object) {
	for _, o := range list {
		set[o.ref] = o
	}
}

// sorted gives the order in which objects are made.
func (set objects) sorted() []*object {
	return slices.SortedFunc(maps.Values(set), func(a, b *object) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.name(), b.name()), cmp.Compare(a.key, b.key))
	})
}

// longestShown keeps rules and certificates out of a plan's line.
const longestShown = 100

// differences names the fields in which a found object is not as wanted. It is "" if there are none.
func differences(found, wanted *object) string {
	was, next := fieldsOf(found), fieldsOf(wanted)
	names := slices.AppendSeq(slices.Collect(maps.Keys(was)), maps.Keys(next))
	slices.Sort(names)
	var phrases []string
	for _, name := range slices.Compact(names) {
		switch moves := gainsAndLosses(rightsIn(name, was[name]), rightsIn(name, next[name])); {
		case was[name] == next[name]:
		case moves != "":
			phrases = append(phrases, name+" "+moves)
		case len(was[name])+len(next[name]) > longestShown:
			phrases = append(phrases, name)
		default:
			from, to := cmp.Or(was[name], "none"), cmp.Or(next[name], "none")
			phrases = append(phrases, fmt.Sprintf("%s from %s to %s", name, from, to))
		}
	}
	return strings.Join(phrases, "; ")
}

// rulePattern finds a comment, a rule with a name, or one without, in a policy of Consul or Vault.
var rulePattern = regexp.MustCompile(
	`#.*|(\w+\s*"[^"]*")\s*\{\s*(?:policy|capabilities)\s*=\s*("\w+"|\[[^\]]*\])|(\w+)\s*=\s*("\w+")`)

// rightsIn gives the rules of a policy, or the items of a list. Any other field has none.
func rightsIn(field, value string) (rights []string) {
	var rules string
	if (field == "Rules" || field == "policy") && json.Unmarshal([]byte(value), &rules) == nil {
		for _, m := range rulePattern.FindAllStringSubmatch(rules, -1) {
			if what := m[1] + m[3]; what != "" {
				rights = append(rights, what+" "+strings.NewReplacer(`"`, "", "[", "", "]", "").Replace(m[2]+m[4]))
			}
		}
	}
	var items []json.RawMessage
	_ = json.Unmarshal([]byte(value), &items) // it need not be a list
	for _, item := range items {
		rights = append(rights, string(item))
	}
	return rights
}

func gainsAndLosses(was, next []string) string {
	var phrases []string
	add := func(verb string, all, except []string) {
		only := slices.DeleteFunc(slices.Clone(all), func(right string) bool { return slices.Contains(except, right) })
		if len(only) > 0 {
			phrases = append(phrases, verb+" "+problem.Some(only))
		}
	}
	add("gains", next, was)
	add("loses", was, next)
	return strings.Join(phrases, " and ")
}

// fieldsOf gives the JSON of each field that has a value. The servers spell "none" in several ways.
func fieldsOf(o *object) map[string]string {
	var raw map[string]json.RawMessage
	_ = json.Unmarshal(o.compared, &raw) // describe has encoded it
	fields := map[string]string{}
	for name, value := range raw {
		if !slices.Contains([]string{"null", `""`, "[]", "{}", "0"}, string(value)) {
			fields[name] = string(value)
		}
	}
	return fields
}

func refsTo(k kind, keys ...string) (refs []ref) {
	for _, key := range keys {
		refs = append(refs, ref{k, key})
	}
	return refs
}

// sortedCopy is never nil, since Vault takes null for "leave it as it is".
func sortedCopy(list []string) []string {
	return append([]string{}, slices.Sorted(slices.Values(list))...)
}
