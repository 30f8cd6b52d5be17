package registry

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strings"
)

// object is a JSON object whose values pass through untouched.
type object map[string]json.RawMessage

// parseObject returns an empty object for null and for anything else that is
// not an object, so that the result can always be written to.
func parseObject(raw json.RawMessage) object {
	var o object
	if json.Unmarshal(raw, &o) != nil || o == nil {
		return object{}
	}
	return o
}

// drop removes keys in any letter case, which is how Consul would read them.
func (o object) drop(keys ...string) {
	maps.DeleteFunc(o, func(have string, _ json.RawMessage) bool {
		return slices.ContainsFunc(keys, func(key string) bool { return strings.EqualFold(have, key) })
	})
}

// encode is for values that cannot fail to marshal: their raw parts have all
// been through the parser.
func encode[T string | []string | object | []object](value T) json.RawMessage {
	raw, err := json.Marshal(value)
	if err != nil {
		panic("registry: " + err.Error())
	}
	return raw
}

// blank reports whether a value is absent, null, or empty of its type.
func blank(raw json.RawMessage) bool {
	return slices.Contains([]string{"", "null", `""`, "0", "false", "[]", "{}"}, string(raw))
}

// sameJSON compares two values, taking a blank field for an absent one: Consul
// versions differ in which blank fields they write.
func sameJSON(a, b json.RawMessage) bool {
	if bytes.Equal(a, b) || blank(a) && blank(b) {
		return true
	}
	opens := func(c byte) bool { return (blank(a) || a[0] == c) && (blank(b) || b[0] == c) }
	switch {
	case opens('{'):
		return sameObject(parseObject(a), parseObject(b))
	case opens('['):
		var as, bs []json.RawMessage
		return json.Unmarshal(a, &as) == nil && json.Unmarshal(b, &bs) == nil && slices.EqualFunc(as, bs, sameJSON)
	}
	return false
}

func sameObject(a, b object) bool {
	for key := range a {
		if !sameJSON(a[key], b[key]) {
			return false
		}
	}
	for key := range b {
		if _, shared := a[key]; !shared && !sameJSON(nil, b[key]) {
			return false
		}
	}
	return true
}
