//go:build soak

package chaos

import (
	"encoding/json"
	"errors"
	"net/http"

	"regkeep/integration/cluster"
)

// row is a service, or else a check.
type row struct {
	Service           service
	ServiceID, Status string
}

// rows is a node's entries, under "service/ID" and "check/ID".
type rows map[string]row

type listedCheck struct{ CheckID, ServiceID, Status string }

func (r rows) addServices(services map[string]service) {
	for id, s := range services {
		r["service/"+id] = row{Service: s}
	}
}

func (r rows) addCheck(c listedCheck) {
	if c.CheckID != "serfHealth" {
		r["check/"+c.CheckID] = row{ServiceID: c.ServiceID, Status: c.Status}
	}
}

func agentRows(a *cluster.Agent) (rows, error) {
	var services map[string]service
	var checks map[string]listedCheck
	err := errors.Join(a.Do(http.MethodGet, "/v1/agent/services", nil, &services), a.Do(http.MethodGet, "/v1/agent/checks", nil, &checks))
	r := rows{}
	r.addServices(services)
	for _, c := range checks {
		r.addCheck(c)
	}
	return r, err
}

func catalogRows(server *cluster.Agent, node string) (rows, error) {
	var catalog struct{ Services map[string]service }
	var checks []listedCheck
	err := errors.Join(server.Do(http.MethodGet, "/v1/catalog/node/"+node, nil, &catalog), server.Do(http.MethodGet, "/v1/health/node/"+node, nil, &checks))
	r := rows{}
	r.addServices(catalog.Services)
	for _, c := range checks {
		r.addCheck(c)
	}
	return r, err
}

// storedAs returns one field of a stored file, such as its Service, as a T.
func storedAs[T any](w *world, file cluster.StoredFile, field string) (value T) {
	text, err := json.Marshal(file.Content[field])
	w.must(errors.Join(err, json.Unmarshal(text, &value)))
	return value
}
