package integration

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"regkeep/integration/cluster"
)

// allocRig is a node with a Nomad whose deregistrations never reach Consul, so
// that the agent goes on holding the services of stopped allocations.
type allocRig struct {
	*cleanupRig
	nomad      *cluster.Nomad
	nomadProxy *cluster.Proxy // regkeep's way to Nomad
	lossy      *cluster.Proxy // Nomad's way to Consul
}

func newAllocRig(t *testing.T, clients int, nomadConfig string) *allocRig {
	t.Helper()
	r := &allocRig{cleanupRig: newCleanupRig(t, clients)}
	r.lossy = r.StartProxy(r.Agent.URL)
	r.lossy.Answer("/v1/agent/service/deregister/", http.StatusOK, "")
	r.lossy.Answer("/v1/agent/check/deregister/", http.StatusOK, "")
	r.nomad = r.StartNomad(cluster.NomadOptions{ConsulToken: r.token.Secret, ConsulAddr: r.lossy.URL, ACLs: true, Config: nomadConfig})
	r.nomadProxy = r.StartProxy(r.nomad.URL)
	r.useNomad(r.nomadProxy.URL, r.nomad.Mint(cluster.NomadPolicy()))
	return r
}

func (r *allocRig) useNomad(addr, token string) {
	r.env = []string{"NOMAD_ADDR=" + addr, "NOMAD_TOKEN=" + token}
}

// serviceOf waits until the catalog has a service of the name, and returns its ID.
func (r *allocRig) serviceOf(name string) (id string) {
	r.t.Helper()
	cluster.Eventually(r.t, "the catalog has "+name, func() error {
		for rowID, row := range r.Agent.Catalog().Services {
			if row["Service"] == name {
				id = rowID
				return nil
			}
		}
		return errors.New("it has not")
	})
	return id
}

func allocationIn(serviceID string) string { return strings.TrimPrefix(serviceID, "_nomad-task-")[:36] }

// workloadID is a service ID as Nomad makes them, of an allocation that never was.
func workloadID(name string) string {
	return fmt.Sprintf("_nomad-task-%s-app-%s-", cluster.UUID(), name)
}

// forget stops a job and has Nomad collect it, with all else that has stopped.
func (r *allocRig) forget(job, serviceID string) {
	r.t.Helper()
	r.nomad.StopJob(job)
	cluster.Eventually(r.t, "Nomad has forgotten "+job, func() error {
		r.nomad.Put("/v1/system/gc", nil)
		err := r.nomad.Do(http.MethodGet, "/v1/allocation/"+allocationIn(serviceID), nil, nil)
		if answer, ok := errors.AsType[*cluster.StatusError](err); ok && answer.Code == http.StatusNotFound {
			return nil
		}
		return fmt.Errorf("the lookup gave %w", err)
	})
}

// leaveRow leaves a service in the catalog alone, as a blocked deregistration does.
func (r *allocRig) leaveRow(id string) {
	r.t.Helper()
	row := r.Agent.Catalog().Services[id]
	r.Agent.Deregister(id)
	cluster.Eventually(r.t, id+" has left the catalog", func() error {
		if r.Agent.Catalog().Services[id] != nil {
			return errors.New("it is still there")
		}
		return nil
	})
	r.Agent.WriteCatalog("Service", row)
}

// registerProxy registers a sidecar as Nomad names it, whether or not its parent is there.
func (n *node) registerProxy(parent string) (id string) {
	n.t.Helper()
	id = parent + "-sidecar-proxy"
	n.Agent.Register(n.token, object{"ID": id, "Name": "web-sidecar-proxy", "Kind": "connect-proxy", "Port": 21000,
		"Proxy": object{"DestinationServiceName": "web", "DestinationServiceID": parent}})
	return id
}
