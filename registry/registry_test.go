package registry

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"regkeep/tokens/secret"
)

func parse(t *testing.T, kind Kind, content string) *Entry {
	t.Helper()
	e, err := ParseEntry(kind, []byte(content))
	if err != nil {
		t.Fatal(err)
	}
	return e
}

func critical(*Entry) string { return Critical }

func TestReplayKeepsFieldsNeverHeardOf(t *testing.T) {
	service := parse(t, KindService, `{"Token":"hunter2","Service":{"ID":"a","Service":"web","Future":{"N":12345678901234567890},"PeerName":"","ModifyIndex":0}}`)
	check := parse(t, KindCheck, `{"Token":"hunter2","Check":{"CheckID":"c","Name":"n","ServiceID":"a"},"ChkType":{"Status":"passing","OnByDefault":false}}`)

	body := string(Set{service.Key: service, check.Key: check}.Units(true)[0].ServiceBody(critical))

	const want = `{"Checks":[{"CheckID":"c","Name":"n","OnByDefault":false,"Status":"critical"}],"Future":{"N":12345678901234567890},"ID":"a","Name":"web"}`
	if body != want {
		t.Errorf("got  %s\nwant %s", body, want)
	}
	if service.Token != secret.New("hunter2") || strings.Contains(string(service.Definition)+string(check.Definition), "hunter2") {
		t.Error("the token must be parsed, and be no part of the definition")
	}
}

func TestSidecarNestsOnlyIfItWasNestedAndWouldNotChange(t *testing.T) {
	for _, tc := range []struct {
		name                        string
		marked, flag, check, nested bool
		parentTags, tags            string
	}{
		{name: "marked", marked: true, flag: true, check: true, nested: true},
		{name: "registered on its own", marked: true, check: true},
		{name: "an agent that does not mark", check: true, nested: true},
		{name: "would gain default checks", marked: true, flag: true},
		{name: "would inherit tags", marked: true, flag: true, check: true, parentTags: `"a"`},
		{name: "has tags of its own", marked: true, flag: true, check: true, parentTags: `"a"`, tags: `"b"`, nested: true},
	} {
		set := Set{}
		add := func(e *Entry) { set[e.Key] = e }
		add(parse(t, KindService, `{"Service":{"ID":"a","Service":"web","Tags":[`+tc.parentTags+`]}}`))
		add(parse(t, KindService, fmt.Sprintf(`{"LocallyRegisteredAsSidecar":%t,"Service":{"ID":"a-sidecar-proxy","Service":"p","Tags":[%s],"Proxy":{"DestinationServiceID":"a"}}}`, tc.flag, tc.tags)))
		if tc.check {
			add(parse(t, KindCheck, `{"Check":{"CheckID":"c","ServiceID":"a-sidecar-proxy"},"ChkType":{"TTL":1}}`))
		}
		if units := set.Units(tc.marked); (len(units) == 1) != tc.nested || (units[0].Sidecar != nil) != tc.nested {
			t.Errorf("%s: got %d units, want nested=%t", tc.name, len(units), tc.nested)
		}
	}
}

func TestSameDefinitionIgnoresOnlyWhatAReplayChanges(t *testing.T) {
	check := func(chkType string) *Entry {
		return parse(t, KindCheck, `{"Check":{"CheckID":"c","Name":"n"},"ChkType":`+chkType+`}`)
	}
	base := check(`{"HTTP":"x","Header":{"A":["1"]}}`)
	for chkType, want := range map[string]bool{
		`{"CheckID":"c","Status":"critical","HTTP":"x","Header":{"A":["1"]},"UDP":"","TTL":0}`:                        true,
		`{"HTTP":"x","Header":{"A":["1"],"User-Agent":["Consul Health Check"],"Accept":["text/plain, text/*, */*"]}}`: true,
		`{"HTTP":"x","Header":{"A":["1"],"Accept":["text/html"]}}`:                                                    false,
		`{"HTTP":"x","Header":{"A":["1","2"]}}`:                                                                       false,
		`{"HTTP":"x"}`:                                                                                                false,
		`{"HTTP":"x","Header":{"A":["1"]},"Future":true}`:                                                             false,
	} {
		if base.SameDefinition(check(chkType)) != want || check(chkType).SameDefinition(base) != want {
			t.Errorf("%s: want %t", chkType, want)
		}
	}
}

func TestAddressable(t *testing.T) {
	for id, want := range map[string]bool{
		"web": true, "a/b": true, "a/": true, "a b?#%é": true, "a..b": true,
		"": false, "a//b": false, "../a": false, "a/..": false, "a/./b": false, "/a": false, ".": false,
	} {
		if Addressable(id) != want {
			t.Errorf("%q: want %t", id, want)
		}
	}
}

// FuzzParseEntry holds that any file is either refused or can be replayed, and that
// what the log keeps of it reads back the same, without the token.
func FuzzParseEntry(f *testing.F) {
	f.Add(`{"Token":"t","Service":{"Kind":"connect-proxy","ID":"a","Service":"web","Tags":["x"],"Connect":null},"LocallyRegisteredAsSidecar":true}`)
	f.Add(`{"token":"t","Check":{"CheckID":"c","ServiceID":"a"},"ChkType":{"TTL":5,"Header":{"A":["b"]}}}`)
	f.Add(`{"Check":{"CheckID":"_node_maintenance"},"ChkType":null}`)
	f.Add(`{"Service":`)
	f.Fuzz(func(t *testing.T, content string) {
		for _, kind := range []Kind{KindService, KindCheck} {
			e, err := ParseEntry(kind, []byte(content))
			if err != nil {
				continue
			}
			again, err := ParseEntry(kind, e.Definition)
			if err != nil || !again.Token.IsZero() || !again.SameDefinition(e) {
				t.Fatalf("%s does not read back: %v", e.Definition, err)
			}
			for _, body := range [][]byte{(&Unit{Head: e.WithTags([]string{"t"})}).ServiceBody(critical), e.CheckBody(Passing)} {
				if !json.Valid(body) {
					t.Fatalf("the replay is %s", body)
				}
			}
		}
	})
}
