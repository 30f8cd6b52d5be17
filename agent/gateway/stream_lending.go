package gateway

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"net/http"

	"regkeep/agent/internal/crowd"
	"regkeep/agent/internal/xds"
	"regkeep/tokens/secret"
)

// Mesh is what the gateway needs of the node to serve Envoy.
type Mesh interface {
	// Backend is the agent's xDS port, or nil while that is not known.
	Backend() *Backend
	// Namespace is the one that regkeep keeps to.
	Namespace() string
	// RegisteredWith returns the token that a proxy's registration is on, or the zero token.
	RegisteredWith(proxyID string) secret.Token
	// ExtendProxy returns what is lent to a stream that comes with a workload's expired token, or nil if it is
	// to pass as it came. With afresh it asks Nomad. Without, it does not block.
	ExtendProxy(ctx context.Context, token secret.Token, proxyID string, afresh bool) Tokens
	// ExtendCheck is the same for a question about the intentions of a service.
	ExtendCheck(token secret.Token, service string) Tokens
}

var errNotDiscovery = refuse(http.StatusForbidden, "the token is lent only to Envoy's discovery methods; use a token of your own")

// chooseLoan decides what the stream is lent, if anything.
func (s *stream) chooseLoan(ctx context.Context) error {
	g, method := s.gateway, s.request.URL.Path
	if xds.IsDiscovery(method) {
		s.proxy = s.first.Proxy(method, g.mesh.Namespace())
	}
	tokens := presented(s.query, s.request.Header)
	switch {
	case s.holder && !xds.IsDiscovery(method):
		return errNotDiscovery
	case s.holder:
		s.lend, s.standIn = true, checkKeyOf(digestOf(s.key))
		return nil
	case len(s.keys) > 0 || len(tokens) != 1:
		return nil
	}
	s.presented, s.standIn = secret.New(tokens[0]), tokens[0]
	switch {
	case s.proxy != "":
		s.tokens = g.mesh.ExtendProxy(ctx, s.presented, s.proxy, true)
	case xds.IsIntentionCheck(method):
		s.tokens = g.readKeys().forCheckKey(tokens[0])
		if s.tokens == nil {
			s.tokens = g.mesh.ExtendCheck(s.presented, s.first.Destination())
		}
	}
	s.lend = s.tokens != nil
	if s.lend {
		takeKeys(Keys{digestOf(tokens[0])}, s.query, s.request.Header)
		crowd.Of(s.request).Trust()
	}
	return nil
}

// checkKeyOf returns what stands for a key in the configuration that Envoy is sent. Before 1.9, Consul has Envoy
// ask it about the intentions of each connection, with the stream's token. A check key opens that method alone.
// It is as long as a token, and is the same for every token, so that no rotation changes a listener.
func checkKeyOf(digest [sha256.Size]byte) string {
	const tokenLength = 36
	derived := sha256.Sum256(append([]byte("regkeep check key "), digest[:]...))
	return hex.EncodeToString(derived[:])[:tokenLength]
}

// forCheckKey returns nil unless the text stands for a key that may be lent a token now.
func (files keyFiles) forCheckKey(text string) Tokens {
	for _, file := range files {
		for _, digest := range file.keys {
			isIts := subtle.ConstantTimeCompare([]byte(checkKeyOf(digest)), []byte(text)) == 1
			if isIts && files.mayHave(digest, file.Role) == nil {
				return file.Tokens
			}
		}
	}
	return nil
}

// stillGranted returns a refusal if what an open stream was lent has been withdrawn.
func (s *stream) stillGranted(ctx context.Context, files keyFiles) error {
	switch {
	case s.holder:
		return files.stillLends(s.call)
	case s.lend && s.proxy != "" && s.gateway.mesh.ExtendProxy(ctx, s.presented, s.proxy, false) == nil:
		return refuse(http.StatusForbidden, "the token is no longer extended")
	}
	return nil
}
