//go:build current

package integration

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// needCurrentConsul fails unless Consul has the auth method jwt, and tokens from it can expire.
func needCurrentConsul(t *testing.T) {
	t.Helper()
	if !cluster.ConsulVersion(t).AtLeast("1.15") {
		t.Fatal("set CONSUL_BIN to Consul 1.15 or later, and NOMAD_BIN to Nomad 1.7 or later")
	}
}

func startCurrentNomad(t *testing.T, c *cluster.Cluster, opts cluster.NomadOptions) *cluster.Nomad {
	t.Helper()
	nomad := c.StartNomad(opts)
	if !nomad.HasIdentities() {
		t.Fatal("set NOMAD_BIN to Nomad 1.7 or later")
	}
	return nomad
}

func TestCurrentConsulLoginIsReplacedBeforeItExpires(t *testing.T) {
	t.Parallel()
	needCurrentConsul(t)
	s := newLoginSite(t, false)
	s.followRecipe("Consul with a JWT", "1h", "1m")
	s.useOneLogin()
	d := s.startWithService()

	s.outlive(func() {})
	s.outlive(func() { s.sign(cluster.Machine()) })
	s.outlive(func() {})

	s.doctor().want(t, "ok", "consul-login", "for 1m0s at a time")
	s.waitLogins(1)
	if output := d.Stderr(); strings.Contains(output, "[WARN]") || len(d.Events("revoke")) < 3 {
		t.Errorf("want three logouts and no warning:\n%s", output)
	}
}

func TestCurrentSystemJobRunsOnItsWorkloadIdentity(t *testing.T) {
	t.Parallel()
	needCurrentConsul(t)
	c := cluster.Start(t, cluster.Options{})
	nomadToken := c.Mint(cluster.RegistrationPolicy(c.Agent.Node))
	nomad := startCurrentNomad(t, c, cluster.NomadOptions{ACLs: true, ConsulToken: nomadToken.Secret})
	s := &loginSite{manualReader: newManualReader(t, c, c.Agent, &cluster.Vault{})}
	site := &jobSite{node: &node{Cluster: c, t: t}}
	stateDir := s.path("/var/lib/regkeep")
	s.admin = append(s.admin, "NOMAD_ADDR="+nomad.URL, "NOMAD_TOKEN="+nomad.Credential())
	nomad.RunJob(regexp.MustCompile(`check \{[^}]*\}`).ReplaceAllString(cluster.ServiceJob("api"), ""))
	recipe := strings.NewReplacer("https://nomad.example.com:4646", nomad.URL, "init nomad ",
		fmt.Sprintf("init nomad -bin %s -consul-addr %s -state-dir /var/lib/regkeep ", c.JobBinary(), c.Agent.URL)).
		Replace(manualBlocks(t, loginsPage, "Nomad", "sh")[0])
	t.Cleanup(func() {
		c.ForbidSecrets("the job's output", nomad.TaskOutput("regkeep"))
		if t.Failed() {
			t.Log(nomad.TaskOutput("regkeep"))
		}
	})

	s.run(recipe, s.admin...)

	cluster.Eventually(t, "Nomad has registered its service", func() error {
		if len(c.Agent.Stored()) == 0 {
			return fmt.Errorf("the catalog has %v", c.Agent.Catalog())
		}
		return nil
	})
	site.waitJobStatus(stateDir, "the job is ready", func(st cluster.Status) bool { return st.Ready })
	c.Revoke(nomadToken)
	s.run("regkeep rotate")
	site.waitJobStatus(stateDir, "Nomad's service is rescued", func(st cluster.Status) bool { return st.Current("registration").Entries == 1 })
	var token cluster.Token
	for _, file := range c.Agent.Stored() {
		token = file.Token
	}
	c.Agent.Register(token, withCheck("web", "web"))
	if c.Server().As(token.Secret).Do(http.MethodPut, "/v1/catalog/deregister", object{"Node": c.Agent.Node, "ServiceID": "absent"}, nil) == nil {
		t.Error("the registration token has the cleanup token's rights")
	}

	t.Log("the job is updated")
	addr := c.ClaimHost() + ":19180"
	_, update, _ := strings.Cut(recipe, "regkeep init nomad ")
	s.run("regkeep init nomad -http "+addr+" "+update, s.admin...)
	cluster.Eventually(t, "the new allocation is ready", func() error {
		s.flap()
		if !c.Alive(token) {
			t.Fatal("the token died with the old allocation")
		}
		probe := c.Server().As("")
		probe.URL = "http://" + addr
		return probe.Do(http.MethodGet, "/readyz", nil, nil)
	})
	s.outlive(func() { s.run("regkeep rotate -revoke-now") })
	s.waitLogins(2)
	if allocs := nomad.Allocations("regkeep"); len(allocs) < 2 {
		t.Errorf("the update made no new allocation: %v", allocs)
	}
}
