package nomad

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"
	"time"

	"github.com/hashicorp/nomad/api"
)

// pageSize keeps each answer to a megabyte or two.
const pageSize = 2000

// Allocation is an allocation as Nomad lists it.
type Allocation struct {
	ID, Namespace, JobID, TaskGroup, NodeID string
	JobVersion                              uint64
	DesiredStatus, ClientStatus             string
	CreateTime                              int64 // Unix nanoseconds

	Region string `json:"-"`
	// Group is nil for an allocation that has ended, and before ReadGroups.
	Group *Group `json:"-"`
}

// Created is by the clock of Nomad's leader.
func (a *Allocation) Created() time.Time { return time.Unix(0, a.CreateTime) }

// Ended reports whether its client has said that all its tasks have stopped.
func (a *Allocation) Ended() bool { return a.ClientStatus == Complete || a.ClientStatus == Failed }

// Steady reports whether it runs, and is meant to go on.
func (a *Allocation) Steady() bool {
	return a.ClientStatus == Running && a.DesiredStatus == api.AllocDesiredStatusRun
}

// Census is what all regions know. It is whole only if Hidden finds nothing.
type Census struct {
	Regions     []string
	Allocations map[string]*Allocation // by ID
	// Silent has the clients that are not ready. They may run allocations that Nomad has forgotten.
	Silent []Node
}

// Census asks the leader of each region. An allocation that exists throughout is listed.
func (c *Client) Census(ctx context.Context) (*Census, error) {
	regions, err := plainQuery[[]string](ctx, c.api, "/v1/regions", api.QueryOptions{})
	if err == nil && len(regions) == 0 {
		err = errors.New("no region is known to Nomad; has it a leader?")
	}
	census := &Census{Regions: regions, Allocations: map[string]*Allocation{}}
	for _, region := range regions {
		if err == nil {
			err = c.countRegion(ctx, census, region)
		}
	}
	return census, err
}

func (c *Client) countRegion(ctx context.Context, census *Census, region string) error {
	q := api.QueryOptions{Region: region, Namespace: "*", Params: map[string]string{"task_states": "false"}}
	err := eachInList(ctx, c.api, "/v1/allocations", q, func(a *Allocation) error {
		a.Region, census.Allocations[a.ID] = region, a
		return nil
	})
	if err == nil {
		err = eachInList(ctx, c.api, "/v1/nodes", api.QueryOptions{Region: region}, func(stub *Node) error {
			if stub.Status == Ready {
				return nil
			}
			node, err := c.NodeIn(ctx, region, stub.ID)
			if node.ID != "" {
				census.Silent = append(census.Silent, node)
			}
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("region %q: %w", region, err)
	}
	return nil
}

func eachInList[T any](ctx context.Context, client *api.Client, path string, q api.QueryOptions, take func(*T) error) error {
	for q.PerPage = pageSize; ; {
		page, meta, err := queryWithMeta[[]*T](ctx, client, path, q)
		if err != nil {
			return err
		}
		for _, item := range page {
			if item == nil {
				return errNotNomad
			}
			if err := take(item); err != nil {
				return err
			}
		}
		if meta.NextToken == "" {
			return nil
		}
		q.NextToken = meta.NextToken
	}
}

// Hidden says why lists of allocations may lack a namespace, or returns "". Nomad leaves out what a
// token cannot read, also from its list of namespaces, so this reads the token's own policies.
func (c *Client) Hidden(ctx context.Context) (string, error) {
	own, err := plainQuery[struct {
		AccessorID, Type string
		Policies         []string
		Roles            []struct{ ID string }
	}](ctx, c.api, "/v1/acl/token/self", api.QueryOptions{})
	if answer, ok := errors.AsType[*answerError](err); ok && answer.text == "ACL support disabled" {
		return "", nil
	}
	if err != nil {
		return "", fmt.Errorf("ask Nomad for its token's policies: %w", err)
	}
	if own.Type == "management" || own.AccessorID == "acls-disabled" {
		return "", nil
	}
	for _, link := range own.Roles {
		role, err := plainQuery[struct{ Policies []struct{ Name string } }](ctx, c.api,
			"/v1/acl/role/"+url.PathEscape(link.ID), api.QueryOptions{})
		if err != nil {
			return "", err
		}
		for _, policy := range role.Policies {
			own.Policies = append(own.Policies, policy.Name)
		}
	}
	capabilities := map[string][]string{"*": nil} // by namespace or pattern
	for _, name := range own.Policies {
		policy, err := plainQuery[struct {
			RulesJSON struct{ Namespaces []namespaceRule }
		}](ctx, c.api, "/v1/acl/policy/"+url.PathEscape(name), api.QueryOptions{})
		if err != nil && !isNotFound(err) { // a policy that is gone gives no right
			return "", err
		}
		for _, rule := range policy.RulesJSON.Namespaces {
			capabilities[rule.Name] = append(capabilities[rule.Name], rule.Capabilities...)
		}
	}
	// Only the closest rule applies to a namespace, so each rule must allow the reading.
	for namespace, has := range capabilities {
		if !slices.Contains(has, "read-job") || slices.Contains(has, "deny") {
			return fmt.Sprintf("Nomad's token lacks read-job in the namespace %q", namespace), nil
		}
	}
	return "", nil
}

type namespaceRule struct {
	Name         string
	Capabilities []string // Nomad adds those that the rule's policy stands for
}

// KeySet returns the JSON Web Key Set with which a region signs workload identities.
func (c *Client) KeySet(ctx context.Context, region string) ([]byte, error) {
	return plainBody(ctx, c.api, "/.well-known/jwks.json", api.QueryOptions{Region: region})
}

// plainBody is for the answers that lack the headers of a query.
func plainBody(ctx context.Context, client *api.Client, path string, q api.QueryOptions) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	body, err := client.Raw().Response(path, q.WithContext(ctx))
	if err != nil {
		return nil, explain(err)
	}
	defer func() { _ = body.Close() }()
	return io.ReadAll(body)
}

func plainQuery[T any](ctx context.Context, client *api.Client, path string, q api.QueryOptions) (out T, err error) {
	body, err := plainBody(ctx, client, path, q)
	if err == nil && json.Unmarshal(body, &out) != nil {
		return out, errNotNomad
	}
	return out, err
}
