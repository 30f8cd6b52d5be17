package apply

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"regkeep/reconcile/internal/plan"
	"regkeep/reconcile/internal/task"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/registry/definitions"
	"regkeep/registry/intent"
	"regkeep/tokens/secret"
)

// acceptedWithoutToken stands for the token in a pending record when ACLs are
// off. No token there means that no version of the definition was accepted.
const acceptedWithoutToken = "none"

// maxEarlier bounds the bodies that a pending record keeps.
const maxEarlier = 4

// recordPending records a declaration before it is sent. Until that is known to have
// worked, the record lists the parts of both the old and the new definition.
func (a Applier) recordPending(s plan.Step) {
	pending := intent.Applied{Declaration: *s.Declaration, Role: storedRole(s), Pending: true, Creates: !a.Cache.Knows(s.Key)}
	var accepted []registry.Key
	if old := s.Applied; old != nil {
		if old.Pending && old.Role == pending.Role && bytes.Equal(old.Body, pending.Body) {
			return
		}
		pending.Token, pending.Earlier, pending.Creates = old.Token, old.Earlier, old.Creates
		if !old.Pending && old.Token == "" {
			pending.Token = acceptedWithoutToken
		}
		if !old.SentEarlier(old.Body) {
			// The accepted body stays first, however many edits follow it.
			pending.Earlier = append(slices.Clone(old.Earlier[:min(len(old.Earlier), maxEarlier-1)]), old.Body)
		}
		pending.Parts = slices.Compact(slices.SortedFunc(slices.Values(slices.Concat(pending.Parts, old.Parts)), registry.Key.Compare))
		if old.Role == pending.Role {
			accepted = old.Accepted()
		}
	}
	pending.Unaccepted = slices.DeleteFunc(pending.Keys(), func(key registry.Key) bool {
		return slices.Contains(accepted, key)
	})
	a.Log.Declared.Put(s.Key, pending)
}

// storedRole is for intent.Applied.Role.
func storedRole(s plan.Step) string {
	if s.Role == registry.RegistrationRole {
		return ""
	}
	return s.Role
}

func needsWrite(err error, s plan.Step) error {
	return report.Needs(err, s.Role, "write access to "+s.Key.String()+" (service_prefix, or node for a node-level check)")
}

func (a Applier) register(ctx context.Context, o *Outcome) error {
	d := *o.Declaration
	pending, _ := a.Log.Declared.Get(d.Key)
	running, retyped := a.runningAliases(pending.Earlier, d), a.retyped(pending.Earlier, d)
	statuses, err := a.statusesToKeep(ctx, o.Token, d, retyped)
	if err != nil {
		return err
	}
	body := d.Request(running, statuses)
	if d.Kind == registry.KindService || len(running) == 0 {
		err := a.Consul.Register(ctx, o.Token, d.Kind, body)
		if task.Lasting(err) && pending.Creates {
			pending.Creates = false
			a.Log.Declared.Put(d.Key, pending)
		}
		if err != nil {
			return needsWrite(err, o.Step)
		}
	}
	if err := a.renewRetyped(ctx, o.Token, retyped, d.Kind, body); err != nil {
		return needsWrite(err, o.Step)
	}
	if err := a.removeOldParts(ctx, o.Step); err != nil {
		return needsWrite(err, o.Step)
	}
	a.Log.Declared.Put(d.Key, intent.Applied{Declaration: d, Role: storedRole(o.Step), Token: o.Token.Fingerprint(), Moved: time.Now()})
	o.Written = d.Keys()
	return nil
}

// statusesToKeep returns the present status of the checks that a registration would make
// start anew, by ID. They would start critical, which takes their service out until the
// first probe, or for a node-level check every service of the node.
func (a Applier) statusesToKeep(ctx context.Context, token secret.Token, d registry.Declaration,
	retyped []registry.Key,
) (map[string]string, error) {
	from := map[string]string{} // the ID of the check whose status each one takes
	for _, key := range retyped {
		from[key.ID] = key.ID
	}
	if d.Kind == registry.KindCheck {
		from[d.ID] = d.ID
		if !a.Cache.Lists(d.Key) {
			from[d.ID] = definitions.IDInConsul(d)
		}
	}
	statuses := map[string]string{}
	for id, running := range from {
		if !a.Cache.Lists(registry.CheckKey(running)) {
			continue
		}
		status, err := a.Guard(token).Status(ctx, running)
		if err != nil {
			return nil, err
		}
		statuses[id] = status
	}
	return statuses, nil
}

// runningAliases lists the checks with alias_node that the agent runs already, just
// as they are declared. To send one again would stall the agent. Without the files
// nothing would tell that such a check is still on its old token, so it is sent.
func (a Applier) runningAliases(earlier []json.RawMessage, d registry.Declaration) (ids []string) {
	for _, check := range d.RemoteAliases() {
		differs := func(body json.RawMessage) bool {
			return !slices.ContainsFunc(registry.Declaration{Key: d.Key, Body: body}.RemoteAliases(), func(old registry.DeclaredCheck) bool {
				return old.ID == check.ID && bytes.Equal(old.Body, check.Body)
			})
		}
		if a.Cache.File(registry.CheckKey(check.ID)) != nil && len(earlier) > 0 && !slices.ContainsFunc(earlier, differs) {
			ids = append(ids, check.ID)
		}
	}
	return ids
}

// retyped lists the checks that have another type than in a version that the agent may be running.
func (a Applier) retyped(earlier []json.RawMessage, next registry.Declaration) (keys []registry.Key) {
	for _, old := range earlier {
		keys = append(keys, definitions.Retyped(registry.Declaration{Key: next.Key, Body: old}, next)...)
	}
	slices.SortFunc(keys, registry.Key.Compare)
	return slices.DeleteFunc(slices.Compact(keys), func(key registry.Key) bool {
		return a.Facts.Policy.Exclude.Match(key.ID)
	})
}

// renewRetyped ends the old probes of checks that changed type, which only their
// removal does. It runs once the agent has accepted the new definition, so that
// a refused edit cannot leave a service without its check.
func (a Applier) renewRetyped(ctx context.Context, token secret.Token, keys []registry.Key,
	kind registry.Kind, body json.RawMessage,
) error {
	if len(keys) == 0 {
		return nil
	}
	var failures []error
	for _, key := range keys {
		if err := a.Consul.Deregister(ctx, token, key); !errors.Is(err, consul.ErrUnknownID) {
			failures = append(failures, err)
		}
	}
	return errors.Join(append(failures, a.Consul.Register(ctx, token, kind, body))...)
}
