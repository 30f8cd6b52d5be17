package envoy

import (
	"encoding/binary"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
)

// message is an encoded protocol buffer. The field numbers in this package are those of Envoy's API.
type message []byte

// with returns the message with one more string or nested message.
func (m message) with(field protowire.Number, value []byte) message {
	return protowire.AppendBytes(protowire.AppendTag(m, field, protowire.BytesType), value)
}

func (m message) withText(field protowire.Number, value string) message {
	return m.with(field, []byte(value))
}

// all returns each occurrence of a string or nested message. Of a number, it returns the encoding.
func (m message) all(field protowire.Number) (found []message) {
	for len(m) > 0 {
		number, kind, size := protowire.ConsumeField(m)
		if size < 0 {
			return nil
		}
		if number == field {
			_, _, tagSize := protowire.ConsumeTag(m)
			value := m[tagSize:size]
			if kind == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			found = append(found, value)
		}
		m = m[size:]
	}
	return found
}

// at follows a path of fields, and returns nil if one is absent.
func (m message) at(path ...protowire.Number) message {
	for _, field := range path {
		found := m.all(field)
		if len(found) == 0 {
			return nil
		}
		m = found[0]
	}
	return m
}

// framed returns the message as gRPC sends it.
func (m message) framed() []byte {
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(m))), m...) //nolint:gosec // They are small.
}

func readMessage(r io.Reader) (message, error) {
	var head [5]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return nil, err
	}
	m := make(message, binary.BigEndian.Uint32(head[1:]))
	_, err := io.ReadFull(r, m)
	return m, err
}
