package definitions

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/hashicorp/hcl/hcl/ast"
	"github.com/hashicorp/hcl/hcl/parser"
	"github.com/hashicorp/hcl/hcl/scanner"
	"github.com/hashicorp/hcl/hcl/token"
)

func parseHCL(source string) (root *node, bad *fault) {
	r := hclReader{line: 1}
	defer func() {
		// The library panics on literals that it cannot convert, with their text.
		if recover() != nil {
			root, bad = nil, &fault{r.line, "not valid HCL: a number is out of range, or a string has a bad escape"}
		}
	}()
	if bad := r.checkTokens(source); bad != nil {
		return nil, bad
	}
	parsed, err := parser.ParseDontErrorOnDuplicateKeys([]byte(source))
	if err != nil {
		return nil, syntaxFault(err)
	}
	root = r.value(parsed.Node)
	return root, r.fault
}

type hclReader struct {
	line  int // where it is, for the report of a panic
	fault *fault
}

// checkTokens finds the faults that the parser cannot handle: it recurses without a
// limit, and takes a file that ends after "=" for complete.
func (r *hclReader) checkTokens(source string) (bad *fault) {
	s := scanner.New([]byte(source))
	s.Error = func(pos token.Pos, message string) {
		if strings.Contains(message, "UTF-8") {
			message = "this is not UTF-8; save the file as UTF-8"
		}
		if bad == nil { // the scanner's messages are fixed strings
			bad = &fault{max(pos.Line, r.line), "not valid HCL: " + message}
		}
	}
	open := []int{0} // the depth inside each open bracket
	words, last := 0, token.EOF
	var size tally
	for t := s.Scan(); t.Type != token.EOF && bad == nil; t = s.Scan() {
		r.line = max(r.line, t.Pos.Line)
		if isValue(t.Type, last) {
			if tooMany := size.add(r.line, t.Type == token.LBRACE); tooMany != nil {
				return tooMany
			}
		}
		switch t.Type {
		case token.COMMENT:
			continue
		case token.LBRACE, token.LBRACK:
			depth := open[len(open)-1] + max(words, 1) // each label of a block is a level
			if depth > maxDepth {
				return tooDeep(r.line)
			}
			open = append(open, depth)
		case token.RBRACE, token.RBRACK:
			open = open[:max(len(open)-1, 1)]
		}
		words++
		if t.Type != token.IDENT && t.Type != token.STRING || last == token.ASSIGN {
			words = 0
		}
		last = t.Type
	}
	switch {
	case bad != nil:
		return bad
	case last == token.EOF:
		return empty()
	case len(open) > 1 || last == token.ASSIGN:
		return cutShort(source)
	}
	return nil
}

// isValue reports whether a token begins a value. A comment counts as one, since
// the parser keeps it too, and so does a quoted key that follows a comma.
func isValue(t, previous token.Type) bool {
	if t == token.COMMENT || t == token.LBRACE || t == token.LBRACK {
		return true
	}
	return t.IsLiteral() && t != token.IDENT && (previous == token.ASSIGN || previous == token.COMMA || previous == token.LBRACK)
}

// innermost matches the wrapping that the parser puts around an error in a list.
var innermost = regexp.MustCompile(`^(?:error while trying to parse \w+ within list: At (\d+):\d+: )+`)

// syntaxFault replaces the parser's message, because that quotes the file.
func syntaxFault(err error) *fault {
	line, message := 1, err.Error()
	if at, ok := errors.AsType[*parser.PosError](err); ok {
		line, message = max(at.Pos.Line, 1), at.Err.Error()
	}
	if match := innermost.FindStringSubmatch(message); match != nil {
		line, _ = strconv.Atoi(match[1])
		message = message[len(match[0]):]
	}
	hint := `expected key = value, or key { ... }`
	switch {
	case strings.HasPrefix(message, "Unknown token"), strings.HasPrefix(message, "unexpected token"):
		hint = "expected a value; strings need double quotes"
	case strings.HasPrefix(message, "error parsing list"):
		hint = `expected a comma or "]"`
	}
	return &fault{line, "not valid HCL: " + hint}
}

func (r *hclReader) value(from ast.Node) *node {
	switch from := from.(type) {
	case *ast.ObjectType:
		n := r.value(from.List)
		n.line = from.Lbrace.Line
		return n
	case *ast.ObjectList:
		n := &node{shape: object, line: 1}
		for _, item := range from.Items {
			n.members = append(n.members, r.member(item.Keys, item.Val))
		}
		return n
	case *ast.ListType:
		n := &node{shape: sequence, line: from.Lbrack.Line}
		for _, item := range from.List {
			n.items = append(n.items, r.value(item))
		}
		return n
	case *ast.LiteralType:
		return r.literal(from.Token)
	}
	return &node{line: r.line}
}

// member reads `a "b" { ... }` as `a { b { ... } }`.
func (r *hclReader) member(keys []*ast.ObjectKey, value ast.Node) member {
	key := r.literal(keys[0].Token)
	m := member{key: key.literal, line: key.line}
	if len(keys) == 1 {
		m.value = r.value(value)
	} else {
		m.value = &node{shape: object, line: key.line, members: []member{r.member(keys[1:], value)}}
	}
	return m
}

func (r *hclReader) literal(t token.Token) *node {
	r.line = max(t.Pos.Line, 1)
	n := &node{shape: text, line: r.line, literal: fmt.Sprint(t.Value())}
	if !utf8.ValidString(n.literal) { // the agent would get another string, and so another ID
		r.fault = &fault{r.line, "not valid HCL: an escape in this string is not UTF-8"}
	}
	switch t.Type {
	case token.NUMBER, token.FLOAT:
		n.shape = number
	case token.BOOL:
		n.shape = boolean
	}
	return n
}
