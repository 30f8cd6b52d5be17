package registry

import "testing"

func TestADefinitionMakesOnlyTheIDsThatTheAgentDerivesFromIt(t *testing.T) {
	for key, want := range map[Key]bool{
		ServiceKey("web"):                       true,
		ServiceKey("web-sidecar-proxy"):         true,
		CheckKey("service:web"):                 true,
		CheckKey("service:web:2"):               true,
		CheckKey("service:web-sidecar-proxy:1"): true,
		ServiceKey("web-2"):                     false,
		ServiceKey("Web"):                       false,
		CheckKey("web"):                         false,
		CheckKey("service:web-2"):               false,
		CheckKey("service:web:extra"):           false,
	} {
		if got := key.DefinedBy(ServiceKey("web")); got != want {
			t.Errorf("%s: got %v", key, got)
		}
	}
	if CheckKey("service:web").DefinedBy(CheckKey("web")) || !CheckKey("web").DefinedBy(CheckKey("web")) {
		t.Error("a check defines itself and nothing else")
	}
}
