package gateway

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"regkeep/agent/internal/crowd"
	"regkeep/agent/internal/xds"
	"regkeep/tokens/secret"
)

// This file passes one gRPC call on to the agent. stream_lending.go decides its token.

const (
	// maxFirstRequest is for the one request that the gateway reads. Envoy lists all its resources in it when it comes back.
	maxFirstRequest = 4 << 20
	// smallFirstRequest is read without waiting for memory.
	smallFirstRequest = 32 << 10
	// maxUpdate is above what any Envoy is sent.
	maxUpdate = 128 << 20
)

var (
	errNotGRPC  = refuse(http.StatusUnsupportedMediaType, "this address serves only gRPC, for Envoy; the HTTP gateway has another")
	errNoXDS    = refusal{http.StatusServiceUnavailable, unavailable, "the Consul agent's xDS port is not known; see regkeep status"}
	errMoved    = refusal{http.StatusServiceUnavailable, unavailable, "the token was replaced; connect again"}
	errStopping = refusal{http.StatusServiceUnavailable, unavailable, "regkeep is restarting; connect again"}
)

// stream is one gRPC call.
type stream struct {
	*call
	end   context.CancelCauseFunc
	first xds.Frame // nil unless the method is known
	proxy string    // "" unless it is known beyond doubt

	// presented is the token that it came with, unless that is a key.
	presented secret.Token
	// standIn replaces the lent token in what the agent sends.
	standIn string
	// token is the one that is lent. The set's mutex guards it.
	token secret.Token
	// answered is set once the agent has accepted the call.
	answered atomic.Bool
}

func (g *Gateway) handleStream(w http.ResponseWriter, r *http.Request) {
	if r.ProtoMajor != 2 || r.Method != http.MethodPost || !strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") {
		g.failUnread(w, r, errNotGRPC)
		return
	}
	ctx, end := context.WithCancelCause(r.Context())
	defer end(nil)
	defer context.AfterFunc(g.stopping, func() { end(errStopping) })()
	s := &stream{end: end}
	resp, release, err := s.open(ctx, g, w, r)
	defer release()
	if err != nil {
		g.failStream(w, cmp.Or(context.Cause(ctx), err))
		return
	}
	defer resp.Body.Close()
	// The agent's answer ends only once the request has.
	defer context.AfterFunc(ctx, func() { _ = errors.Join(r.Body.Close(), resp.Body.Close()) })()
	s.copyHeader(w.Header(), "", resp.Header)
	g.mark(w.Header(), s.outcome())
	w.WriteHeader(resp.StatusCode)
	if err := s.relay(w, resp); err != nil {
		setStatus(w.Header(), http.TrailerPrefix, asRefusal(cmp.Or(context.Cause(ctx), err)))
		return
	}
	s.copyHeader(w.Header(), http.TrailerPrefix, resp.Trailer)
	if s.lend && slices.Contains([]string{resp.Header.Get(grpcStatus), resp.Trailer.Get(grpcStatus)}, unauthenticated) {
		s.tokens.Suspect()
	}
}

// open admits the call, and returns the agent's answer. release is to be called in any case.
func (s *stream) open(ctx context.Context, g *Gateway, w http.ResponseWriter, r *http.Request) (resp *http.Response, release func(), err error) {
	var held []func()
	release = func() {
		for _, undo := range held {
			undo()
		}
	}
	s.call, err = g.identify(r)
	if err != nil {
		return nil, release, err
	}
	if slices.ContainsFunc(s.keys, s.mentions) {
		return nil, release, errKeyElsewhere
	}
	forget, err := s.readFirst(w)
	if err != nil {
		return nil, release, err
	}
	defer forget()
	if err := s.chooseLoan(ctx); err != nil {
		return nil, release, err
	}
	leave, err := g.streams.add(s)
	if err != nil {
		return nil, release, err
	}
	held = append(held, leave, crowd.Of(r).Keep())
	resp, err = s.send(ctx)
	return resp, release, err
}

// readFirst reads the request that says whom the call is about. It counts against the memory limit until forget is called.
func (s *stream) readFirst(w http.ResponseWriter) (forget func(), err error) {
	r := s.request
	if !xds.IsDiscovery(r.URL.Path) && !xds.IsIntentionCheck(r.URL.Path) {
		return func() {}, nil
	}
	cutShort := refuse(http.StatusBadRequest, "the first request did not arrive whole")
	allowStall(w)
	head, err := xds.ReadHead(r.Body)
	switch {
	case err != nil:
		return nil, cutShort
	case head.Compressed():
		return nil, refuse(http.StatusBadRequest, "compressed requests are not served")
	case head.Size() > maxFirstRequest:
		return nil, refuse(http.StatusRequestEntityTooLarge, fmt.Sprintf("the first request is over %d bytes", maxFirstRequest))
	}
	forget = func() {}
	if head.Size() > smallFirstRequest {
		forget, err = acquire(r.Context(), head.Size(), s.gateway.budget.forBody(s.holder))
		if err != nil {
			return nil, err
		}
	}
	s.first, err = head.ReadFrame(r.Body)
	if err != nil {
		forget()
		return nil, cutShort
	}
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
	return forget, nil
}

func (s *stream) send(ctx context.Context) (*http.Response, error) {
	g := s.gateway
	var backend *Backend
	if !g.waitUntil(ctx, func() bool { backend = g.mesh.Backend(); return backend != nil }) {
		return nil, errNoXDS
	}
	endpoint, out := backend.Anonymous, s.request.WithContext(ctx)
	out.Header.Del("Grpc-Encoding") // the agent would compress its answers in the same way
	out.Header.Del("Grpc-Accept-Encoding")
	if s.lend {
		if !g.waitUntil(ctx, func() bool { return g.streams.takeCurrent(s) }) {
			return nil, errNoToken
		}
		if err := s.confirmKey(); err != nil {
			return nil, err
		}
		endpoint = backend.Own
		out.Header.Set(tokenHeader, s.token.Reveal())
	} else if strings.HasPrefix(endpoint.Address, "unix://") && !g.grpc.private {
		return nil, errPrivateAgent
	}
	out.Host, out.RequestURI, out.Trailer = "", "", nil
	out.URL = &url.URL{Scheme: endpoint.URL.Scheme, Host: endpoint.URL.Host, Path: s.request.URL.Path}
	out.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(s.first), s.request.Body), s.request.Body}
	s.first = nil
	resp, err := endpoint.Transport.RoundTrip(out)
	if err != nil {
		err = errors.New(s.token.Scrub(err.Error()))
	}
	if ctx.Err() == nil {
		g.streams.noteAgent(endpoint.Address, err)
	}
	return resp, err
}

// relay returns nil when the agent has ended the call. It holds one message at a time, so a proxy
// that is slow to read holds up only its own stream, and that ends after stallLimit.
func (s *stream) relay(w http.ResponseWriter, resp *http.Response) error {
	out := http.NewResponseController(w)
	// An answer that is only a status must end with its headers.
	if resp.Header.Get(grpcStatus) != "" {
		return nil
	}
	s.answered.Store(true)
	if err := out.Flush(); err != nil {
		return err
	}
	for {
		head, err := xds.ReadHead(resp.Body)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case head.Size() > maxUpdate || head.Compressed():
			return errors.New("the agent's answer is too large, or is compressed")
		}
		frame, err := head.ReadFrame(resp.Body)
		if err != nil {
			return err
		}
		_ = out.SetWriteDeadline(time.Now().Add(stallLimit)) // if the stream has ended, Write says so
		if _, err := w.Write(s.withoutToken(frame)); err != nil {
			return err
		}
		if err := errors.Join(out.Flush(), out.SetWriteDeadline(time.Time{})); err != nil {
			return err
		}
	}
}

// withoutToken is needed since Consul before 1.9 puts a stream's token in the listeners that it sends.
// What replaces it has the same length, so the message stays whole.
func (s *stream) withoutToken(frame xds.Frame) xds.Frame {
	token := []byte(s.token.Reveal())
	if len(token) == 0 || !bytes.Contains(frame, token) {
		return frame
	}
	return bytes.ReplaceAll(frame, token, []byte(fmt.Sprintf("%-*.*s", len(token), len(token), s.standIn)))
}

func (s *stream) copyHeader(to http.Header, prefix string, from http.Header) {
	for name := range maps.Keys(from) {
		for _, value := range from[name] {
			to.Add(prefix+name, s.token.Scrub(value))
		}
	}
}

// The header and the codes by which gRPC ends a call.
const (
	grpcStatus        = "Grpc-Status"
	invalidArgument   = "3"
	permissionDenied  = "7"
	resourceExhausted = "8"
	grpcUnavailable   = "14"
	unauthenticated   = "16"
)

func setStatus(header http.Header, prefix string, answer refusal) {
	code := map[int]string{
		http.StatusBadRequest: invalidArgument, http.StatusForbidden: permissionDenied,
		http.StatusTooManyRequests: resourceExhausted, http.StatusRequestEntityTooLarge: resourceExhausted,
	}[answer.status]
	header.Set(prefix+grpcStatus, cmp.Or(code, grpcUnavailable))
	header.Set(prefix+"Grpc-Message", "regkeep gateway: "+answer.text)
}

// failStream refuses a call that has had no answer yet.
func (g *Gateway) failStream(w http.ResponseWriter, err error) {
	answer := asRefusal(err)
	if errors.Is(err, context.Canceled) {
		answer = errCallerGone
	}
	g.logger.Debug("the gateway answered a stream itself", "reason", err)
	w.Header().Set("Content-Type", "application/grpc")
	setStatus(w.Header(), "", answer)
	g.mark(w.Header(), answer.outcome)
}
