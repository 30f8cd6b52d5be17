// Package xds knows the little that the gateway must know of Envoy's protocols: which gRPC methods
// there are, how their messages are framed, and whom a request is about.
package xds

import (
	"encoding/binary"
	"errors"
	"io"
	"strings"

	"google.golang.org/protobuf/encoding/protowire"

	"regkeep/registry"
)

// The methods by which Envoy gets its configuration, each with the number of the field that has its node.
var discovery = map[string]protowire.Number{
	"/envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources": 2,
	"/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources": 2,
	"/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources":  1,
}

// IsDiscovery reports whether a method is one by which Envoy gets its configuration.
func IsDiscovery(method string) bool { return discovery[method] != 0 }

// IsIntentionCheck reports whether a method is the one by which Envoy asks Consul before 1.9 about each connection.
func IsIntentionCheck(method string) bool {
	return method == "/envoy.service.auth.v2.Authorization/Check" ||
		method == "/envoy.service.auth.v2alpha.Authorization/Check"
}

// headSize is that of a flag for compression, and a length.
const headSize = 5

// Head is what comes before each message.
type Head [headSize]byte

// ReadHead returns io.EOF at the end of a stream.
func ReadHead(r io.Reader) (head Head, err error) {
	_, err = io.ReadFull(r, head[:])
	return head, err
}

// Size is that of the message.
func (h Head) Size() int64 { return int64(binary.BigEndian.Uint32(h[1:])) }

// Compressed reports whether the message cannot be read as it is.
func (h Head) Compressed() bool { return h[0] != 0 }

// ReadFrame reads the message, and returns it after its head.
func (h Head) ReadFrame(r io.Reader) (Frame, error) {
	frame := make(Frame, headSize+h.Size())
	_, err := io.ReadFull(r, frame[copy(frame, h[:]):])
	if errors.Is(err, io.EOF) {
		return nil, io.ErrUnexpectedEOF
	}
	return frame, err
}

// Frame is a message with its head.
type Frame []byte

// Proxy returns the ID of the proxy that a stream's first request asks for. It is "" unless that is
// beyond doubt a proxy of the agent's own node, in the given namespace.
func (f Frame) Proxy(method, namespace string) string {
	const id, metadata, fields, key, value, text = 1, 3, 1, 1, 2, 3
	node := discovery[method]
	entries, whole := values(f[headSize:], node, metadata, fields)
	for _, entry := range entries {
		switch name, known := only(entry, key); {
		case !known || name == "node_name": // a server would look for it on that node
			return ""
		case name == "namespace":
			if asked, known := only(entry, value, text); !known || !registry.SameNamespace(asked, namespace) {
				return ""
			}
		}
	}
	if proxy, known := only(f[headSize:], node, id); whole && known {
		return proxy
	}
	return ""
}

// Destination returns the name of the service that an intention check is about, or "".
func (f Frame) Destination() string {
	const attributes, destination, principal = 1, 2, 4
	identity, _ := only(f[headSize:], attributes, destination, principal)
	// It is spiffe://DOMAIN/ns/NAMESPACE/dc/DATACENTER/svc/NAME.
	if parts := strings.Split(identity, "/"); len(parts) == 9 && parts[7] == "svc" && !strings.ContainsAny(identity, "%?#") {
		return parts[8]
	}
	return ""
}

// only is false unless a field occurs once. Of several, Consul would take the last.
func only(message []byte, path ...protowire.Number) (string, bool) {
	found, whole := values(message, path...)
	if !whole || len(found) != 1 {
		return "", false
	}
	return string(found[0]), true
}

// values returns each occurrence of a field that is nested along a path. whole is false for a malformed message.
func values(message []byte, path ...protowire.Number) (found [][]byte, whole bool) {
	if len(path) == 0 {
		return [][]byte{message}, true
	}
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 || number == path[0] && kind != protowire.BytesType {
			return nil, false
		}
		if number == path[0] {
			_, _, tagSize := protowire.ConsumeTag(message)
			content, _ := protowire.ConsumeBytes(message[tagSize:])
			inner, whole := values(content, path[1:]...)
			if !whole {
				return nil, false
			}
			found = append(found, inner...)
		}
		message = message[size:]
	}
	return found, true
}
