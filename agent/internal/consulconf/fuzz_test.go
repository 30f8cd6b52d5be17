package consulconf

import (
	"slices"
	"testing"
)

// FuzzKeys takes each token out of a file, and expects every other value to stay.
func FuzzKeys(f *testing.F) {
	f.Add("# The agent.\r\nacl {\r\n  tokens {\r\n    Agent = \"a\"\r\n  }\r\n}\r\nservice { name = \"web\", token = \"b\" }")
	f.Add(`{"acl": {"tokens": {"agent": "a", "default": "a"}}, "services": [{"name": "web", "token": "b"}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		keys, _ := Keys([]byte(text))
		for _, key := range keys {
			if !key.IsToken {
				continue
			}
			rest, err := Without([]byte(text), key)
			if err != nil {
				continue
			}
			at := slices.Index(keys, key)
			if left, err := Keys(rest); err != nil || !slices.Equal(left, slices.Delete(slices.Clone(keys), at, at+1)) {
				t.Errorf("without %s, the file is %q: %v", key.Path, rest, err)
			}
		}
	})
}
