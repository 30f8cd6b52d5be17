package node

import (
	"os"
	"strings"
	"testing"
)

func TestACredentialThatIsEmptyOrCutShortIsRefused(t *testing.T) {
	const (
		uuid   = "3f2a9c1e-7b4d-4e8a-9c0f-1a2b3c4d5e6f"
		plain  = "s.0123456789abcdefghijKLMN"
		signed = "hvs.CAESIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAGh4KHGh2cy4wMTIzNDU2Nzg5YWJjZGVmZ2hpaktMTU4"
	)
	for _, c := range []struct{ name, whole string }{
		{"role-id", uuid}, {"payments.token", uuid}, {"secret-id", uuid}, {"secret-id", plain}, {"secret-id", signed},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := newRig(t)
			r.isImage = true
			r.give(fromSettings, fleetSettings+`token "payments" { token_file = "/etc/regkeep/payments.token" }`)
			r.give("payments.token", uuid)
			r.give(c.name, "")
			r.wantRefused(everything, c.name+" cannot be used")
			r.give(c.name, c.whole)
			r.run(everything)
			for _, length := range []int{0, 1, 3, 9, 20, len(c.whole) / 2, len(c.whole) - 1} {
				r.give(c.name, c.whole[:length]+"\n")
				r.wantRefused(everything, c.name+" cannot be used")
			}
		})
	}
}

func TestANodeThatWouldLackACredentialIsLeftAsItIs(t *testing.T) {
	const name = "/etc/regkeep/secret-id"
	r := newRig(t)
	r.must(os.Remove(r.from + "/secret-id"))
	wantLeft := func(switches string) {
		t.Helper()
		before := r.snapshot()
		r.wantChanges(r.run(switches), "leave "+name)
		r.wantFiles(before)
	}
	wantLeft(everything)
	r.isImage = true
	wantLeft(everything)
	r.write(name, "\n")
	wantLeft(everything)

	r.write(settingsFile, fleetSettings)
	plan := r.run("apply force")
	r.wantShown(plan, "The image has no "+name)
	if !plan.Settled() {
		t.Errorf("an image that gets its credentials later: %v", plan)
	}
}

func TestCredentialsForANodeByNameMustSayWhoseTheyAre(t *testing.T) {
	r := newRig(t)
	r.give(fromNodeName, "")
	r.wantRefused(everything, "does not say whose")
	r.must(os.Remove(r.from + "/" + fromNodeName))
	r.wantRefused(everything, "does not say whose")
	forAnyNode := strings.ReplaceAll(fleetSettings, "-{node}", "")
	r.give(fromSettings, forAnyNode+`node_name = "client-1"`)
	r.wantRefused(everything, "does not say whose")
	r.give(fromSettings, forAnyNode)
	r.run(everything)
}
