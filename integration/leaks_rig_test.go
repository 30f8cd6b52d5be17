package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"regkeep/integration/cluster"
)

// leakRig runs audit and cleanup -tokens through proxies, with the rights that init prints.
type leakRig struct {
	*cluster.Cluster
	t      testing.TB
	consul *cluster.Proxy
	vault  *cluster.Vault
	nomad  *cluster.Nomad
	// rights is the policy of audit. The tokens are those that the next command gets.
	rights                              string
	consulToken, nomadToken, vaultToken string
	flags                               []string
}

func newLeakRig(t testing.TB, opts cluster.Options) *leakRig {
	t.Helper()
	c := cluster.Start(t, opts)
	r := &leakRig{Cluster: c, t: t, consul: c.StartProxy(c.Agent.URL), vault: c.StartVault()}
	r.rights = c.Init("policy-audit", "-fleet-prefix", "fleet")
	r.consulToken = c.Mint(r.rights).Secret
	vaultRules := strings.Join(submatches(`(?m)^#   (path .*)$`, r.rights), "\n")
	r.useVaultRules(vaultRules + "\n" + `path "twin/roles/*" { capabilities = ["read"] }`)
	r.flags = []string{"-vault-mount", "consul", "-min-age", "0s", "-grace", "500ms"}
	return r
}

func (r *leakRig) useVaultRules(rules string) {
	r.vault.Put("/v1/sys/policies/acl/audit", object{"policy": rules})
	var answer struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	r.vault.Must(http.MethodPost, "/v1/auth/token/create", object{"policies": []string{"audit"}, "no_default_policy": true}, &answer)
	r.vaultToken = r.Secret("a Vault token", answer.Auth.Token)
}

func (r *leakRig) startNomad(opts cluster.NomadOptions) {
	opts.ACLs, opts.ConsulToken = true, r.Mint(cluster.RegistrationPolicy(r.Agent.Node)+`agent_prefix "" { policy = "read" }`).Secret
	r.nomad = r.StartNomad(opts)
	r.nomadToken = r.nomad.Mint(cluster.NomadPolicy())
}

// mayDelete gives the Consul token what cleanup -tokens -apply needs.
func (r *leakRig) mayDelete() {
	r.consulToken = r.Mint(strings.Replace(r.rights, `acl = "read"`, `acl = "write"`, 1)).Secret
}

func (r *leakRig) env() []string {
	env := []string{
		"CONSUL_HTTP_ADDR=" + r.consul.URL, "CONSUL_HTTP_TOKEN=" + r.consulToken, "VAULT_ADDR=" + r.vault.URL, "VAULT_TOKEN=" + r.vaultToken,
	}
	if r.nomad != nil {
		env = append(env, "NOMAD_ADDR="+r.nomad.URL, "NOMAD_TOKEN="+r.nomadToken)
	}
	return env
}

func (r *leakRig) run(command string, flags ...string) cluster.Result {
	return r.StartRegkeep(r.env(), append([]string{command}, flags...)...).Result()
}

// leakReport is the JSON of audit, and of cleanup -tokens.
type leakReport struct {
	t      testing.TB
	Totals map[string]int `json:"totals"`
	Tokens []struct {
		Accessor string `json:"accessor"`
		Kind     string `json:"kind"`
		Evidence string `json:"evidence"`
		Result   string `json:"result"`
	} `json:"tokens"`
	Unchecked []struct {
		Reason string `json:"reason"`
	} `json:"unchecked"`
	UndoFile string          `json:"undo_file"`
	Nodes    json.RawMessage `json:"nodes"`
}

func (r *leakRig) report(code int, command string, flags ...string) leakReport {
	r.t.Helper()
	result, report := r.run(command, slices.Concat(r.flags, flags, []string{"-json"})...), leakReport{t: r.t}
	if err := json.Unmarshal([]byte(result.Stdout), &report); err != nil || result.Code != code {
		r.t.Fatalf("%s %q: want exit code %d, got %d, %s\n%s", command, flags, code, result.Code, result.Stderr, strings.Join(strings.Fields(result.Stdout), " "))
	}
	return report
}

func (r *leakRig) collect(code int, flags ...string) leakReport {
	r.t.Helper()
	return r.report(code, "cleanup", append(flags, "-tokens")...)
}

// wantTokens expects exactly these tokens to have a result.
func (l leakReport) wantTokens(result string, tokens ...cluster.Token) leakReport {
	l.t.Helper()
	var got, want []string
	for _, token := range l.Tokens {
		if token.Result == result {
			got = append(got, token.Accessor)
		}
	}
	for _, token := range tokens {
		want = append(want, token.Accessor)
	}
	if diff := cmp.Diff(want, got, cmpopts.SortSlices(strings.Compare)); diff != "" {
		l.t.Errorf("the tokens that are %s (-want +got):\n%s\nall: %+v\n%+v", result, diff, l.Tokens, l.Unchecked)
	}
	return l
}

// wantKept expects a token to be listed as unchecked, for a reason.
func (l leakReport) wantKept(token cluster.Token, reason string) leakReport {
	l.t.Helper()
	for _, listed := range l.Tokens {
		if listed.Accessor == token.Accessor && listed.Result == "unchecked" && strings.Contains(listed.Evidence, reason) {
			return l
		}
	}
	l.t.Errorf("%s is not unchecked for %q: %+v", token.Accessor, reason, l.Tokens)
	return l
}

func (l leakReport) wantUnseen(pattern string) leakReport {
	l.t.Helper()
	if !regexp.MustCompile(pattern).MatchString(fmt.Sprint(l.Unchecked)) {
		l.t.Errorf("nothing that is unchecked matches %q: %+v", pattern, l.Unchecked)
	}
	return l
}

// loseLease mints a token of a role whose maximum TTL is then a second, and has Vault forget the lease.
func (r *leakRig) loseLease(role string) cluster.Token {
	r.t.Helper()
	r.vault.AddRole(role, `key "a" { policy = "read" }`, time.Hour, time.Hour)
	token, _ := r.vault.Creds(role)
	r.vault.Put("/v1/consul/config/access", object{"address": r.ClaimHost() + ":1", "token": r.Root})
	r.vault.Put("/v1/sys/leases/revoke-force/consul/creds/"+role, nil)
	r.vault.Put("/v1/consul/config/access", object{"address": r.Server().Host + ":18500", "token": r.Root})
	r.shorten("consul", role)
	return token
}

// shorten gives a role a maximum TTL of a second, and waits until its tokens are older.
func (r *leakRig) shorten(mount, role string) {
	r.t.Helper()
	var stored struct{ Data object }
	r.vault.Get("/v1/"+mount+"/roles/"+role, &stored)
	r.vault.Put("/v1/"+mount+"/roles/"+role, object{"consul_policies": stored.Data["consul_policies"], "ttl": "1s", "max_ttl": "1s"})
	<-time.After(time.Second)
}

// trustKubernetes adds the one kind of auth method that every Consul has.
// It returns a login that says of itself what Nomad's do.
func (r *leakRig) trustKubernetes(method string) (logIn func(requestedBy string) cluster.Token) {
	issuer := r.StartIssuer()
	r.Server().Put("/v1/acl/auth-method", object{"Name": method, "Type": "kubernetes", "Config": object{
		"Host": issuer.KubernetesURL, "CACert": r.ReadFile(issuer.KubernetesCA), "ServiceAccountJWT": issuer.Sign(cluster.Machine()),
	}})
	r.Server().Put("/v1/acl/binding-rule", object{"AuthMethod": method, "BindType": "service", "BindName": "gone"})
	return func(requestedBy string) (token cluster.Token) {
		login := object{"AuthMethod": method, "BearerToken": issuer.Sign(cluster.Machine()), "Meta": object{"requested_by": requestedBy}}
		r.Server().As("").Must(http.MethodPost, "/v1/acl/login", login, &token)
		r.Secret("a login's token", token.Secret)
		return token
	}
}
