//go:build soak

package integration

import "testing"

func TestSoakSetupBindsEachLoginToItsNode(t *testing.T) {
	t.Parallel()
	s := startTwoNodes(t)
	for _, p := range s.loginPlans() {
		t.Log("the login", p.name)
		s.apply(t, p)
		s.wantOwnLoginOnly(t, p)
	}
}
