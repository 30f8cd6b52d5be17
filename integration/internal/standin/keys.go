package standin

import (
	"io"
	"maps"
	"net/http"
	"strings"
)

// key is a key of the KV store.
type key struct {
	Key     string
	Value   []byte
	Session string
}

// session never expires. Its keys are deleted when it is destroyed.
type session struct{ ID, Name, Node string }

func (c *Consul) routeKeys() {
	route(c, "PUT /v1/session/create", nil, func(r call) (session, error) {
		made, err := decode[struct{ Name string }](r)
		c.catalog.touch()
		s := session{ID: Accessor(c.catalog.indexText()), Name: made.Name, Node: Node}
		c.sessions[s.ID] = s
		return s, err
	})
	route(c, "PUT /v1/session/renew/{id}", nil, func(r call) ([]session, error) {
		if s, alive := c.sessions[r.PathValue("id")]; alive {
			return []session{s}, nil
		}
		return nil, refusal{http.StatusNotFound, "Session id '" + r.PathValue("id") + "' not found"}
	})
	route(c, "PUT /v1/session/destroy/{id}", nil, func(r call) (bool, error) {
		delete(c.sessions, r.PathValue("id"))
		maps.DeleteFunc(c.keys, func(_ string, k key) bool { return k.Session == r.PathValue("id") })
		return true, nil
	})
	route(c, "PUT /v1/kv/{key...}", nil, c.putKey)
	route(c, "GET /v1/kv/{key...}", nil, c.readKeys)
}

func (c *Consul) putKey(r call) (bool, error) {
	name, holder := r.PathValue("key"), r.URL.Query().Get("acquire")
	if old := c.keys[name].Session; holder != "" && old != "" && old != holder {
		return false, nil
	}
	value, err := io.ReadAll(r.Body)
	c.keys[name] = key{name, value, holder}
	return true, err
}

func (c *Consul) readKeys(r call) (found []key, _ error) {
	name := r.PathValue("key")
	for _, k := range sortedValues(c.keys) {
		if k.Key == name || r.URL.Query().Has("recurse") && strings.HasPrefix(k.Key, name) {
			found = append(found, k)
		}
	}
	if len(found) == 0 {
		return nil, refusal{status: http.StatusNotFound}
	}
	return found, nil
}
