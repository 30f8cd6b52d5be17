package integration

import (
	"net/http"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

// otherWorkloads are instances of the service api. They share the minute of
// TestExpiredWorkloadTokensAreExtendedOnThreeConditions.
type otherWorkloads struct {
	*serviceNode
	stripped workload // its token has lost its rights
	narrow   workload // its token may write api, and no sidecar
	blind    workload // its sidecar has an upstream that its token may not read
	plain    workload // it is not Nomad's
}

func withSidecar(id, name string, upstreams ...string) object {
	var list []object
	for i, upstream := range upstreams {
		list = append(list, object{"DestinationName": upstream, "LocalBindPort": 9000 + i})
	}
	service := withCheck(id, name)
	service["Connect"] = object{"SidecarService": object{
		"Check": object{"CheckID": id + "-proxy-ttl", "TTL": "1h"}, "Proxy": object{"Upstreams": list},
	}}
	return service
}

func (w workload) tryRegister(client cluster.Client, service object) error {
	return client.Do(http.MethodPut, "/v1/agent/service/register", service, nil)
}

func (n *serviceNode) mintForAMinute(rules string) (token cluster.Token) {
	n.t.Helper()
	n.Server().Must(http.MethodPut, "/v1/acl/token",
		object{"Policies": []object{{"Name": n.CreatePolicy(rules)}}, "ExpirationTTL": "1m"}, &token)
	n.Secret("a workload's token", token.Secret)
	return token
}

func (n *serviceNode) startOtherWorkloads(allocation string) otherWorkloads {
	n.t.Helper()
	const (
		api     = `service "api" { policy = "write" }` + "\n"
		sidecar = `service "api-sidecar-proxy" { policy = "write" }` + "\n" + `node_prefix "" { policy = "read" }`
	)
	prefix := "_nomad-task-" + allocation + "-app-api-"
	o := otherWorkloads{
		serviceNode: n,
		stripped:    workload{prefix + "stripped", n.MintForService("api", time.Minute)},
		narrow:      workload{prefix + "narrow", n.mintForAMinute(api)},
		blind:       workload{prefix + "blind", n.mintForAMinute(api + sidecar)},
		plain:       workload{"api-plain", n.MintForService("api", time.Minute)},
	}
	for _, w := range []workload{o.stripped, o.narrow, o.plain} {
		n.Agent.Register(w.token, withCheck(w.id, "api"))
	}
	n.Agent.Register(o.blind.token, withSidecar(o.blind.id, "api", "db"))

	var record object
	n.Server().Get("/v1/acl/token/"+o.stripped.token.Accessor, &record)
	delete(record, "ServiceIdentities")
	n.Server().Put("/v1/acl/token/"+o.stripped.token.Accessor, record)
	return o
}

func (o otherWorkloads) wantNoNewRights(t *testing.T) {
	narrow, blind := o.viaGateway(o.narrow.token), o.viaGateway(o.blind.token)
	if err := o.narrow.tryRegister(narrow, withCheck(o.narrow.id, "api")); err != nil {
		t.Errorf("what it could do is refused: %v", err)
	}
	asGateway := withCheck(o.narrow.id, "api")
	asGateway["Kind"], asGateway["Port"] = "mesh-gateway", 8443
	for what, err := range map[string]error{
		"a heartbeat with no rights": o.stripped.tryBeat(o.viaGateway(o.stripped.token), "passing"),
		"a sidecar":                  o.narrow.tryRegister(narrow, withSidecar(o.narrow.id, "api")),
		"a gateway":                  o.narrow.tryRegister(narrow, asGateway),
		"an unreadable upstream":     o.blind.tryRegister(blind, withSidecar(o.blind.id, "api", "db")),
	} {
		if !refusedAsExpired(err) {
			t.Errorf("%s: got %v", what, err)
		}
	}
	status := o.daemon.WaitPass()
	for _, w := range []workload{o.stripped, o.blind, {o.blind.id + "-sidecar-proxy", o.blind.token}} {
		if entry := status.Entry(w.id); entry.Token != w.token.Fingerprint() {
			t.Errorf("it has left its token: %+v", entry)
		}
	}
	if events := o.daemon.Events("extend-failed"); len(events) != 2 {
		t.Errorf("the history has %+v", events)
	}
}

func (o otherWorkloads) wantReservedIDsRefused(t *testing.T) {
	gateway := o.viaGateway(o.plain.token)
	for _, id := range []string{"_node_maintenance", "_Node_Maintenance", "_service_maintenance:db"} {
		check := object{"Name": id, "ServiceID": o.plain.id, "TTL": "1h", "Status": "passing"}
		if err := gateway.Do(http.MethodPut, "/v1/agent/check/register", check, nil); !refusedAsExpired(err) {
			t.Errorf("%s: got %v", id, err)
		}
	}
	if err := gateway.Do(http.MethodPut, "/v1/agent/service/maintenance/"+o.plain.id+"?enable=true", nil, nil); err != nil {
		t.Errorf("its own maintenance mode is refused: %v", err)
	}
}

func (o otherWorkloads) wantNoReturnUnasked(t *testing.T, toNomad *cluster.Proxy) {
	operator := o.WriteFile("operator", o.Mint(cluster.NodeChecksPolicy(o.Agent.Node)).Secret)
	if result := o.Regkeep("cleanup", "-consul-addr", o.Agent.URL, "-token-file", operator,
		"-force", "-node", o.Agent.Node, "-id", o.plain.id, "-apply"); result.Code != 0 {
		t.Fatal(result)
	}
	if err := o.plain.tryRegister(o.viaGateway(o.plain.token), withCheck(o.plain.id, "api")); !refusedAsExpired(err) {
		t.Errorf("a service that was cut off got %v", err)
	}

	gateway, service := o.viaGateway(o.narrow.token), withCheck(o.narrow.id, "api")
	toNomad.Answer("/v1/allocation/", http.StatusInternalServerError, "No cluster leader")
	if err := o.narrow.tryRegister(gateway, service); err != nil {
		t.Errorf("while Nomad cannot be asked, a service that the agent has got %v", err)
	}
	o.Agent.Deregister(o.narrow.id)
	if err := o.narrow.tryRegister(gateway, service); !refusedAsExpired(err) {
		t.Errorf("while Nomad cannot be asked, a service that the agent lacks got %v", err)
	}
	toNomad.Heal()
	cluster.Eventually(t, "it returns on Nomad's word", func() error { return o.narrow.tryRegister(gateway, service) })
}
