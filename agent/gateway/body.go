package gateway

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"time"
)

const (
	maxBody = 1 << 20 // twice Consul's default limit for a value or a transaction
	// smallBody is read without waiting for memory, so that heartbeats never wait.
	smallBody = 8 << 10
)

// readBody reads a request's body whole. A large one counts against the memory limit
// until release is called.
func readBody(w http.ResponseWriter, r *http.Request, memory *limit) (body []byte, release func(), err error) {
	if r.ContentLength == 0 {
		return nil, func() {}, nil
	}
	tooLarge := refuse(http.StatusRequestEntityTooLarge, fmt.Sprintf("the body is over %d bytes; send it to Consul directly", maxBody))
	cutShort := refuse(http.StatusBadRequest, "the body did not arrive whole")
	if r.ContentLength > maxBody {
		return nil, nil, tooLarge
	}
	allowStall(w)
	body, err = io.ReadAll(io.LimitReader(r.Body, smallBody+1))
	if err != nil {
		return nil, nil, cutShort
	}
	release = func() {}
	if len(body) > smallBody {
		size := r.ContentLength
		if size < 0 { // chunked
			size = maxBody
		}
		release, err = acquire(r.Context(), size, memory)
		if err != nil {
			return nil, nil, err
		}
		allowStall(w)
		// With MinRead to spare, the buffer never grows past what was counted.
		whole := bytes.NewBuffer(append(make([]byte, 0, size+1+bytes.MinRead), body...))
		_, err = whole.ReadFrom(io.LimitReader(r.Body, size+1-int64(len(body))))
		body = whole.Bytes()
	}
	switch {
	case err != nil:
		release()
		return nil, nil, cutShort
	case len(body) > maxBody:
		release()
		return nil, nil, tooLarge
	}
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
	return body, release, nil
}

// allowStall gives the caller stallLimit, from now, to send the rest of its body.
func allowStall(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(stallLimit)) // at worst the connection has gone
}
