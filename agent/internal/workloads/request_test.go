package workloads

import (
	"reflect"
	"testing"

	"regkeep/registry"
)

func TestParse(t *testing.T) {
	for _, c := range []struct {
		path, body string
		want       request // zero for a refusal
	}{
		{"service/register", `{"id": "a", "name": "web", "Check": null, "Checks": [{"CheckID": "c", "AliasService": "b"}], "Meta": {"x_y": "z"}}`,
			request{"a", "", true, "web", false, []string{"service:a", "service:a:1", "service:a:2", "c"}, []string{"b"},
				[]string{"web"}, nil}},
		{"service/register", `{"Name": "w", "Connect": {"SidecarService": {"Proxy": {"DestinationServiceID": "b"}}}}`,
			request{"w", "", true, "w", true, []string{"service:w", "service:w:1", "service:w:2", "service:w-sidecar-proxy", "service:w-sidecar-proxy:1", "service:w-sidecar-proxy:2"}, []string{"b"},
				[]string{"w", "w-sidecar-proxy"}, []registry.Proxy{{Kind: "connect-proxy"}}}},
		{"check/register", `{"Name": "c", "ServiceID": "a"}`, request{serviceID: "a", registers: true, checkIDs: []string{"c"}}},
		{"service/deregister/a/b", "", request{serviceID: "a/b"}},
		{"check/update/c", `{}`, request{checkID: "c"}},

		{"service/register", `{"ID": "a", "id": "b", "Name": "web"}`, request{}},
		{"service/register", `{"ID": "a", "Name": "web"} {"ID": "b"}`, request{}},
		{"service/register", `{"ID": "a"}`, request{}},
		{"service/register", `{"ID": "a", "Name": "web", "Connect": {"SidecarService": {"ID": "b"}}}`, request{}},
		{"service/register", `{"ID": "a", "Name": "web", "Connect": {"sidecar_service": {"ID": "b"}}}`, request{}},
		{"service/register", `{"ID": "a", "Name": "web", "Checks": [{"CheckID": "b"}], "Check\u017f": []}`, request{}},
		{"service/register", `{"ID": "a", "Name": "web", "Connect": {"SidecarService": {"Name": "web"}}}`, request{}},
		{"service/register", `{"ID": "a", "Name": "web", "Proxy": {"destination_service_id": "b"}}`, request{}},
		{"check/register", `{"ID": "c", "ServiceID": "a", "AliasNode": "n"}`, request{}},
		{"service/register", `[]`, request{}},
		{"check/register", `{"ID": "c"}`, request{}},
		{"check/register", `{"ID": "c", "ServiceID": "a", "service_id": "b"}`, request{}},
		{"service/deregister/", "", request{}},
		{"maintenance", "", request{}},
		{"token/agent", "", request{}},
	} {
		got, err := parse("/v1/agent/"+c.path, []byte(c.body))
		if !reflect.DeepEqual(got, c.want) || (err != nil) != reflect.DeepEqual(c.want, request{}) {
			t.Errorf("%s %s: got %+v, %v", c.path, c.body, got, err)
		}
	}
}
