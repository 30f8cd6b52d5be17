package gateway

import (
	"bytes"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// The three places where Consul looks for a token, in the order that it does.
const (
	tokenParameter = "token"
	tokenHeader    = "X-Consul-Token"
	bearerHeader   = "Authorization"
)

// presented lists every token in a request. The first is the one that counts.
func presented(query url.Values, header http.Header) []string {
	var tokens []string
	for _, value := range slices.Concat(query[tokenParameter], header[tokenHeader]) {
		tokens = append(tokens, words(value)...)
	}
	for _, value := range header[bearerHeader] {
		tokens = append(tokens, bearer(value)...)
	}
	return tokens
}

// words splits at commas too, since some clients join a repeated header with them.
func words(value string) []string {
	return strings.FieldsFunc(value, func(r rune) bool { return r <= ' ' || r == ',' })
}

func bearer(value string) []string {
	if parts := words(value); len(parts) > 1 && strings.EqualFold(parts[0], "bearer") {
		return parts[1:]
	}
	return nil
}

// takeKeys removes the keys from wherever a token may be, and returns them. The
// caller is a holder if the token that counts is a key; then no token is left.
func takeKeys(keys Keys, query url.Values, header http.Header) (holder bool, taken []string) {
	for i, token := range presented(query, header) {
		if keys.has(token) {
			holder = holder || i == 0
			taken = append(taken, token)
		}
	}
	if len(taken) == 0 {
		return false, nil
	}
	slices.Sort(taken)
	taken = slices.Compact(taken)
	drop := func(values map[string][]string, name string, tokens func(string) []string) {
		values[name] = slices.DeleteFunc(values[name], func(value string) bool {
			return slices.ContainsFunc(tokens(value), func(token string) bool { return holder || keys.has(token) })
		})
		if len(values[name]) == 0 {
			delete(values, name)
		}
	}
	drop(query, tokenParameter, words)
	drop(header, tokenHeader, words)
	drop(header, bearerHeader, bearer)
	return holder, taken
}

// mentions finds a key elsewhere in a request, such as in the Token of a nested
// sidecar. It need not take constant time: the caller has shown that it knows this key.
func (c *call) mentions(key string) bool {
	contains := func(text string) bool { return strings.Contains(text, key) }
	for _, fields := range []map[string][]string{c.query, c.request.Header} {
		for name, values := range fields {
			if contains(name) || slices.ContainsFunc(values, contains) {
				return true
			}
		}
	}
	return contains(c.request.URL.Path) || bytes.Contains(c.body, []byte(key))
}
