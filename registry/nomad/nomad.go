// Package nomad asks Nomad whether the allocation behind a service still lives.
//
// This package only reads. It returns Nomad's answers, and the caller decides what
// is an orphan. Nomad leaves unreadable namespaces out of lists without an error,
// and a wrong cluster knows no allocation at all. So absence is reported only from
// a lookup by ID, together with what Nomad knows of the node.
package nomad

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
)

const requestTimeout = 15 * time.Second

var workloadID = regexp.MustCompile(`^_nomad-task-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-`)

// AllocationOf returns the allocation named in a Nomad workload's service ID, or "".
func AllocationOf(serviceID string) string {
	if match := workloadID.FindStringSubmatch(strings.ToLower(serviceID)); match != nil {
		return match[1]
	}
	return ""
}

// Owns reports whether Nomad registered the ID.
func Owns(id string) bool { return strings.HasPrefix(strings.ToLower(id), "_nomad-") }

// IsClient reports whether the ID is a Nomad client's own service.
func IsClient(serviceID string) bool {
	return strings.HasPrefix(strings.ToLower(serviceID), "_nomad-client-")
}

// The client statuses of an allocation that the planner tells apart, and NotFound.
const (
	Complete = api.AllocClientStatusComplete
	Failed   = api.AllocClientStatusFailed
	Lost     = api.AllocClientStatusLost
	Running  = api.AllocClientStatusRunning
	NotFound = "not found"
)

// Node statuses.
const (
	Ready = api.NodeStatusReady
	Down  = api.NodeStatusDown
)

// Node is a Nomad client.
type Node struct {
	ID, Name, Status, HTTPAddr string
	StatusUpdatedAt            int64 // Unix seconds
	Attributes                 struct {
		ConsulNode       string `json:"unique.consul.name"`
		ConsulDatacenter string `json:"consul.datacenter"`
		Version          string `json:"nomad.version"`
	}
}

func (n Node) runsOn(consulNode, datacenter string) bool {
	return strings.EqualFold(n.Attributes.ConsulNode, consulNode) && strings.EqualFold(n.Attributes.ConsulDatacenter, datacenter)
}

// ListensOn reports whether the node's HTTP address is the one given, which is
// how a client advertises itself in Consul.
func (n Node) ListensOn(host string, port int) bool {
	return n.HTTPAddr == net.JoinHostPort(host, strconv.Itoa(port))
}

// Answer is what Nomad said of one allocation: a status, or why there is none.
type Answer struct {
	Status string
	Err    error
}

// NodeReport is what Nomad said of one Consul node.
type NodeReport struct {
	Nodes       []Node // the Nomad clients that name this Consul node as theirs
	NodeErr     error  // why Nodes may be incomplete
	Allocations map[string]Answer
	Now         time.Time // by Nomad's clock; zero unless the caller has set it
}

// Ended reports whether Nomad says that an allocation has ended. It believes "not found"
// only from a Nomad that has this node as ready. A nil report says nothing.
func (r *NodeReport) Ended(allocationID string) bool {
	if r == nil {
		return false
	}
	switch r.Allocations[allocationID].Status {
	case Complete, Failed, Lost:
		return true
	case NotFound:
		return r.NodeErr == nil && slices.ContainsFunc(r.Nodes, func(n Node) bool { return n.Status == Ready })
	}
	return false
}

type allocation struct{ ID, ClientStatus string }

var errNotNomad = errors.New("the answer is not what Nomad sends; check -nomad-addr")

// query decodes only the fields that T names; allocations carry their whole job.
func query[T any](ctx context.Context, client *api.Client, path string, q api.QueryOptions) (out T, index uint64, err error) {
	out, meta, err := queryWithMeta[T](ctx, client, path, q)
	return out, meta.LastIndex, err
}

func queryWithMeta[T any](ctx context.Context, client *api.Client, path string, q api.QueryOptions) (T, api.QueryMeta, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout+q.WaitTime+q.WaitTime/16)
	defer cancel()
	var out T
	meta, err := client.Raw().Query(path, &out, q.WithContext(ctx))
	if err != nil {
		return out, api.QueryMeta{}, explain(err)
	}
	return out, *meta, nil
}

func explain(err error) error {
	if answer, ok := errors.AsType[api.UnexpectedResponseError](err); ok {
		return &answerError{answer.StatusCode(), strings.TrimSpace(answer.Body())}
	}
	if request, ok := errors.AsType[*url.Error](err); ok {
		err = request.Err
	}
	return fmt.Errorf("no answer from Nomad: %w", err)
}

func isNotFound(err error) bool {
	answer, ok := errors.AsType[*answerError](err)
	return ok && answer.status == http.StatusNotFound
}

type answerError struct {
	status int
	text   string
}

func (e *answerError) Error() string {
	message := fmt.Sprintf("Nomad answered %d: %.200s", e.status, e.text)
	if e.status == http.StatusForbidden || strings.Contains(e.text, "Unknown allocation") {
		message += `; its token needs node { policy = "read" } and read-job in namespace "*"`
	}
	return message
}

// lookUp asks the leader for one allocation. Only Nomad's own 404 for an absent
// allocation is NotFound; a proxy's 404, or one for a hidden namespace, is not.
func lookUp(ctx context.Context, client *api.Client, id string) Answer {
	found, _, err := query[allocation](ctx, client, "/v1/allocation/"+id, api.QueryOptions{})
	if answer, ok := errors.AsType[*answerError](err); ok && answer.status == http.StatusNotFound && answer.text == "alloc not found" {
		return Answer{Status: NotFound}
	}
	if err == nil && (found.ID != id || found.ClientStatus == "") {
		err = errNotNomad
	}
	if err != nil {
		return Answer{Err: err}
	}
	return Answer{Status: found.ClientStatus}
}
