package xds

import (
	"bytes"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
)

const delta = "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources"

func field(number protowire.Number, parts ...[]byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), slices.Concat(parts...))
}

func frame(parts ...[]byte) Frame { return append(make(Frame, headSize), slices.Concat(parts...)...) }

func id(name string) []byte { return field(1, []byte(name)) }

func metadata(key, value string) []byte {
	return field(3, field(1, field(1, []byte(key)), field(2, field(3, []byte(value)))))
}

func TestAProxyIsKnownOnlyBeyondDoubt(t *testing.T) {
	for name, c := range map[string]struct {
		request         Frame
		namespace, want string
	}{
		"plain":                   {frame(field(1, id("web"))), "", "web"},
		"the default namespace":   {frame(field(1, id("web"), metadata("namespace", "Default"))), "", "web"},
		"regkeep's namespace":     {frame(field(1, id("web"), metadata("namespace", "team"))), "team", "web"},
		"another namespace":       {frame(field(1, id("web"), metadata("namespace", "team"))), "", ""},
		"no namespace but ours":   {frame(field(1, id("web"), metadata("namespace", ""))), "team", ""},
		"another node":            {frame(field(1, id("web"), metadata("node_name", "other"))), "", ""},
		"two IDs":                 {frame(field(1, id("web"), id("db"))), "", ""},
		"two nodes, which merge":  {frame(field(1, id("web")), field(1, id("db"))), "", ""},
		"metadata in a later one": {frame(field(1, id("web")), field(1, metadata("node_name", "other"))), "", ""},
		"cut short":               {frame(field(1, id("web")), []byte{0x0a, 5}), "", ""},
		"empty":                   {frame(), "", ""},
	} {
		if got := c.request.Proxy(delta, c.namespace); got != c.want {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestTheDestinationOfACheck(t *testing.T) {
	for identity, want := range map[string]string{
		"spiffe://x.consul/ns/default/dc/dc1/svc/web":     "web",
		"spiffe://x.consul/ns/default/dc/dc1/svc/w%65b":   "",
		"spiffe://x.consul/ns/default/dc/dc1?/svc/web":    "",
		"spiffe://x.consul/ns/default/dc/dc1/svc/web/api": "",
		"spiffe://x.consul/agent/client/dc/dc1/id/web":    "",
	} {
		if got := frame(field(1, field(2, field(4, []byte(identity))))).Destination(); got != want {
			t.Errorf("%s: got %q", identity, got)
		}
	}
}

// FuzzProxy compares the parser with the protobuf library's. The first field of an Any is a string, as a node's ID is.
func FuzzProxy(f *testing.F) {
	f.Add(slices.Concat(id("web"), metadata("namespace", "default")))
	f.Add(slices.Concat(id("web"), id("db")))
	f.Fuzz(func(t *testing.T, node []byte) {
		frame(node).Destination()
		got := frame(field(1, node)).Proxy(delta, "")
		var want anypb.Any
		if got != "" && proto.Unmarshal(node, &want) == nil && got != want.GetTypeUrl() {
			t.Errorf("got %q, where Consul would read %q", got, want.GetTypeUrl())
		}
		if head, err := ReadHead(bytes.NewReader(node)); err == nil && head.Size() < 1<<16 {
			if read, err := head.ReadFrame(bytes.NewReader(node[headSize:])); err == nil && !bytes.HasPrefix(node, read) {
				t.Errorf("the frame is %x", read)
			}
		}
	})
}
