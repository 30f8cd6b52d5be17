package definitions

import (
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"unicode/utf8"
)

func parseJSON(source string) (*node, *fault) {
	if strings.TrimSpace(source) == "" {
		return nil, empty()
	}
	for offset, r := range source { // encoding/json would replace such bytes without an error
		if r == utf8.RuneError && !strings.HasPrefix(source[offset:], string(utf8.RuneError)) {
			return nil, &fault{lineAt(source, offset), "this is not UTF-8; save the file as UTF-8"}
		}
	}
	// Only Unmarshal gives a syntax error's offset in the whole text. It does not recurse.
	if err, ok := errors.AsType[*json.SyntaxError](json.Unmarshal([]byte(source), new(json.RawMessage))); ok {
		line := lineAt(source, int(err.Offset)-1)
		switch message := err.Error(); {
		case strings.Contains(message, "unexpected end"):
			return nil, cutShort(source)
		case strings.Contains(message, "max depth"):
			return nil, tooDeep(line)
		}
		return nil, &fault{line, "not valid JSON; look for a missing or extra comma, quote or bracket, or a comment"}
	}
	r := jsonReader{source: source, tokens: json.NewDecoder(strings.NewReader(source)), line: 1}
	r.tokens.UseNumber()
	root := r.value(1)
	if r.fault == nil && root.shape != object {
		r.fault = &fault{root.line, `the file must hold one object, such as {"service": {...}} or {"services": [...]}`}
	}
	return root, r.fault
}

// jsonReader builds the tree of a text that is known to be valid.
type jsonReader struct {
	source string
	tokens *json.Decoder
	offset int
	line   int
	tally  tally
	fault  *fault
}

func (r *jsonReader) next() json.Token {
	token, err := r.tokens.Token()
	end := int(r.tokens.InputOffset())
	r.line += strings.Count(r.source[r.offset:end], "\n")
	r.offset = end
	if err != nil && r.fault == nil {
		r.fault = &fault{r.line, "not valid JSON"}
	}
	return token
}

func (r *jsonReader) value(depth int) *node {
	token := r.next()
	n := &node{line: r.line}
	if bad := r.tally.add(r.line, token == json.Delim('{')); bad != nil {
		r.fault = bad
		return n
	}
	switch token := token.(type) {
	case string:
		n.shape, n.literal = text, token
	case json.Number:
		n.shape, n.literal = number, token.String()
	case bool:
		n.shape, n.literal = boolean, strconv.FormatBool(token)
	case json.Delim:
		switch {
		case depth > maxDepth:
			r.fault = tooDeep(r.line)
		case token == '[':
			n.shape = sequence
			for r.fault == nil && r.tokens.More() {
				n.items = append(n.items, r.value(depth+1))
			}
		default:
			n.shape, n.members = object, r.members(depth)
		}
		r.next()
	}
	return n
}

func (r *jsonReader) members(depth int) (members []member) {
	seen := map[string]bool{}
	for r.fault == nil && r.tokens.More() {
		key, _ := r.next().(string)
		if seen[key] { // Consul would drop the first without an error
			r.fault = &fault{r.line, quote(key) + " is set twice; keep one"}
			break
		}
		seen[key] = true
		m := member{key: key, line: r.line}
		m.value = r.value(depth + 1)
		members = append(members, m)
	}
	return members
}
