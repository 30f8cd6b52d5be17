package standin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
)

// call is one request whose token is alive.
type call struct {
	*http.Request
	w     http.ResponseWriter
	token string
}

// refusal is an answer other than 200.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

// route serves a pattern. before, if not nil, may block, and returns what to do after
// the answer. answer runs under mu.
func route[T any](c *Consul, pattern string, before func(*http.Request) func(), answer func(call) (T, error)) {
	c.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		if before != nil {
			defer before(r)()
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		token := cmp.Or(r.Header.Get("X-Consul-Token"), c.slots["default"])
		if !c.tokens[token] {
			http.Error(w, "ACL not found", http.StatusForbidden)
			return
		}
		value, err := answer(call{r, w, token})
		switch refused, isRefusal := err.(refusal); { //nolint:errorlint // nothing here wraps an error
		case isRefusal:
			http.Error(w, refused.text, refused.status)
		case err != nil:
			http.Error(w, err.Error(), http.StatusInternalServerError)
		default:
			_ = json.NewEncoder(w).Encode(value) // the caller has gone
		}
	})
}

func decode[T any](r call) (value T, err error) {
	if err := json.NewDecoder(r.Body).Decode(&value); err != nil {
		return value, refusal{http.StatusBadRequest, "Request decode failed: " + err.Error()}
	}
	return value, nil
}

var filterTerm = regexp.MustCompile("^(\\w+) (?:(==|!=) \"(.*)\"|matches `(.*)`)$")

// filter returns the rows that pass the request's filter. It knows ==, != and matches
// on the given fields, joined by "or".
func filter[T any](r call, rows []T, field func(T, string) string) ([]T, error) {
	expression := r.URL.Query().Get("filter")
	if expression == "" {
		return rows, nil
	}
	var terms []func(T) bool
	for text := range strings.SplitSeq(expression, " or ") {
		parts := filterTerm.FindStringSubmatch(text)
		if parts == nil {
			return nil, fmt.Errorf("the stand-in does not know the filter %q", text)
		}
		pattern, err := regexp.Compile(parts[4])
		if err != nil {
			return nil, err
		}
		terms = append(terms, func(row T) bool {
			if parts[2] == "" {
				return pattern.MatchString(field(row, parts[1]))
			}
			return (field(row, parts[1]) == parts[3]) == (parts[2] == "==")
		})
	}
	passed := []T{}
	for _, row := range rows {
		for _, term := range terms {
			if term(row) {
				passed = append(passed, row)
				break
			}
		}
	}
	return passed, nil
}
