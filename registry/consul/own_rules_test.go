package consul

import (
	"strings"
	"testing"
)

var ruleSamples = map[string]struct{ writes, hides bool }{
	`service_prefix "" { policy = "read" }`:                       {},
	"# \"write\"\nkey \"write\" { policy = \"read\" }":            {},
	`key_prefix "a/" { policy = "deny" }`:                         {},
	`key_prefix "a/" { policy = "write" }`:                        {writes: true},
	`operator = "\u0077rite"`:                                     {writes: true},
	"service \"a\" {\npolicy = \"read\"\nintentions = \"write\"}": {writes: true},
	`{"key": {"a": {"policy": "write"}}}`:                         {writes: true},
	`Service "a" { Policy = "Deny" }`:                             {hides: true},
	`{"node_prefix": {"db": {"policy": "deny"}}}`:                 {hides: true},
	`namespace "a" { service "b" { policy = "deny" } }`:           {hides: true},
}

func TestOwnRulesShowWritesAndDenials(t *testing.T) {
	for rules, want := range ruleSamples {
		var got OwnRules
		if err := got.add("it", rules); err != nil || (got.Writes != "") != want.writes || (got.Hides != "") != want.hides {
			t.Errorf("%s: got %+v, %v", rules, got, err)
		}
	}
}

// FuzzOwnRules checks that a rule to write is found whatever stands before it.
func FuzzOwnRules(f *testing.F) {
	for rules := range ruleSamples {
		f.Add(rules)
	}
	f.Fuzz(func(t *testing.T, rules string) {
		var alone, withWrite OwnRules
		if alone.add("it", rules) != nil || strings.HasPrefix(strings.TrimSpace(rules), "{") {
			return
		}
		if withWrite.add("it", "acl = \"write\"\n"+rules) == nil && withWrite.Writes == "" {
			t.Error("the write was not found")
		}
	})
}
