package leaked

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/go-jose/go-jose/v4"

	"regkeep/agent/config"
	"regkeep/agent/connect"
	"regkeep/reconcile/leak"
	"regkeep/registry/consul"
	"regkeep/registry/nomad"
)

// TestOnlyAMethodWithOurKeysAloneIsOurs has one server stand for Consul, Nomad and the key sets.
func TestOnlyAMethodWithOurKeysAloneIsOurs(t *testing.T) {
	ours, _, _ := ed25519.GenerateKey(nil)
	theirs, _, _ := ed25519.GenerateKey(nil)
	routes := http.NewServeMux()
	server := httptest.NewServer(routes)
	defer server.Close()
	for path, keys := range map[string][]jose.JSONWebKey{
		"/.well-known/jwks.json": {{Key: ours}}, "/theirs": {{Key: theirs}}, "/both": {{Key: ours}, {Key: theirs}}, "/none": {},
	} {
		routes.HandleFunc(path, func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: keys})
		})
	}
	routes.HandleFunc("/.well-known/openid-configuration", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"jwks_uri": %q}`, server.URL+"/.well-known/jwks.json")
	})
	var method string
	routes.HandleFunc("/v1/acl/auth-method/m", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, `{"Config": {%s}}`, method) })

	address := config.Server{Addr: server.URL}
	client, err := connect.Network{}.Consul(config.Consul{Server: address}, true)
	if err != nil {
		t.Fatal(err)
	}
	reader := Reader{Consul: client}
	reader.Nomad, _ = connect.Network{}.Nomad(config.Nomad{Server: address})
	der, _ := x509.MarshalPKIXPublicKey(ours)
	at := func(path string) string { return fmt.Sprintf(`"JWKSURL": %q`, server.URL+path) }
	// The sets are at 127.0.0.1, which stands for each Consul server. Nothing listens on 127.0.0.2.
	for name, c := range map[string]struct {
		method, consulServer string
		vouched              bool
		reason               string // empty if it is ours
	}{
		"our set":              {at("/.well-known/jwks.json"), "127.0.0.1", false, ""},
		"our key":              {fmt.Sprintf(`"JWTValidationPubKeys": [%q]`, pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})), "", false, ""},
		"by discovery":         {fmt.Sprintf(`"OIDCDiscoveryURL": %q`, server.URL), "127.0.0.1", false, ""},
		"ours only from here":  {at("/.well-known/jwks.json"), "127.0.0.2", false, "from 127.0.0.2"},
		"that, with a word":    {at("/.well-known/jwks.json"), "127.0.0.2", true, ""},
		"their set":            {at("/theirs"), "127.0.0.1", false, "trusts another Nomad"},
		"theirs, with a word":  {at("/theirs"), "127.0.0.1", true, "trusts another Nomad"},
		"both":                 {at("/both"), "127.0.0.1", false, "also trusts"},
		"an empty set":         {at("/none"), "127.0.0.1", false, "not a key set"},
		"no keys":              {"", "127.0.0.1", false, "has no keys"},
		"an address of a file": {`"JWKSURL": "file:///keys"`, "127.0.0.1", false, "not an http"},
	} {
		method, reader.leaks.AuthMethods = c.method, nil
		if c.vouched {
			reader.leaks.AuthMethods = []string{"m"}
		}
		logins := &leak.Logins{
			Census:  &nomad.Census{Regions: []string{"global"}},
			Members: map[string]consul.Member{"server": {Server: true, Address: c.consulServer}},
		}
		got := reader.readMethods(t.Context(), logins, []string{"m"})["m"]
		if got.Ours != (c.reason == "") || !strings.Contains(got.Gap.Reason, c.reason) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
