package envoy

import (
	"bytes"
	"io"
	"maps"
	"slices"
	"strings"
)

// The kinds of resource that a TCP proxy has. Each is the end of its type's URL.
const (
	clusters  = "Cluster"
	endpoints = "ClusterLoadAssignment"
	listeners = "Listener"
)

type resource struct {
	version string
	body    message
}

// session is one stream. What the proxy has been sent outlasts it.
type session struct {
	*Proxy
	out io.Writer
	// watched has the clusters whose endpoints this stream has asked for.
	watched []string
	// nonces has that of the last answer of each kind that this stream has asked for.
	nonces map[string]string
}

func (b Bootstrap) method() string {
	if b.Delta {
		return "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources"
	}
	return "/envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources"
}

func (b Bootstrap) typeURL(kind string) string {
	if b.Delta {
		part := map[string]string{clusters: "cluster", endpoints: "endpoint", listeners: "listener"}[kind]
		return "type.googleapis.com/envoy.config." + part + ".v3." + kind
	}
	return "type.googleapis.com/envoy.api.v2." + kind
}

// begin asks for the clusters. A proxy that comes back asks at once for all that it had.
func (s *session) begin() {
	s.ask(clusters, false)
	if s.resources[clusters] != nil {
		s.askForTheRest()
	}
}

func (s *session) askForTheRest() {
	if !slices.Equal(s.watched, s.clustersWithEndpoints()) {
		s.ask(endpoints, false)
	}
	if _, asked := s.nonces[listeners]; !asked {
		s.ask(listeners, false)
	}
}

func (s *session) clustersWithEndpoints() (names []string) {
	const discoveryType, eds = 2, 3
	for name, cluster := range s.resources[clusters] {
		if bytes.Equal(cluster.body.at(discoveryType), []byte{eds}) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// ask sends a request, or an acknowledgement. If that fails, the stream's answer ends too.
func (s *session) ask(kind string, acknowledge bool) {
	nonce, asked := s.nonces[kind]
	s.nonces[kind] = nonce
	var names, added []string
	if kind == endpoints {
		if !acknowledge {
			wanted := s.clustersWithEndpoints()
			added = slices.DeleteFunc(slices.Clone(wanted), func(name string) bool { return slices.Contains(s.watched, name) })
			s.watched = wanted
		}
		names = s.watched
	}
	var m message
	if s.Delta {
		m = m.with(1, s.node()).withText(2, s.typeURL(kind))
		for _, name := range added {
			m = m.withText(3, name)
		}
		for name, r := range s.resources[kind] {
			if !asked {
				m = m.with(5, message{}.withText(1, name).withText(2, r.version))
			}
		}
		if acknowledge {
			m = m.withText(6, nonce)
		}
	} else {
		m = m.withText(1, s.versions[kind]).with(2, s.node()).withText(4, s.typeURL(kind)).withText(5, nonce)
		for _, name := range names {
			m = m.withText(3, name)
		}
	}
	_, _ = s.out.Write(m.framed())
}

// accept takes in an answer, and acknowledges it.
func (s *session) accept(answer message) {
	url := string(answer.at(4))
	kind := url[strings.LastIndex(url, ".")+1:]
	now := map[string]resource{}
	if s.Delta || kind == endpoints {
		maps.Copy(now, s.resources[kind])
	}
	for _, item := range answer.all(2) {
		if s.Delta {
			now[string(item.at(3))] = resource{string(item.at(1)), item.at(2, 2)}
		} else {
			now[string(item.at(2, 1))] = resource{body: item.at(2)}
		}
	}
	if s.Delta {
		for _, name := range answer.all(6) {
			delete(now, string(name))
		}
	}
	s.versions[kind], s.nonces[kind] = string(answer.at(1)), string(answer.at(5))
	s.apply(kind, now, answer)
	s.ask(kind, true)
	if kind == clusters {
		s.askForTheRest()
	}
}
