package observe

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"regkeep/reconcile/internal/node"
	"regkeep/reconcile/internal/task"
	"regkeep/registry"
	"regkeep/registry/consul"
	"regkeep/tokens/secret"
)

// This file tells a left-over file from that of an entry which the agent's lists hide from the token.

// answer is what the agent has shown of an entry that it does not list. It holds until the file is written again.
type answer struct {
	written  time.Time
	leftover bool
}

// findLeftovers fills in o.Local.Leftovers. An entry that is not asked about keeps its last answer.
func (r *Reader) findLeftovers(ctx context.Context, token secret.Token, o *node.Observation) {
	local, before := o.Local, r.answers
	r.answers = map[registry.Key]answer{}
	var ofServices, checks []*registry.Entry
	askedAgain := 0
	for key, file := range local.Files {
		if local.Agent.Has(key) || r.wasListed(key) { // the latter is a reload, or else the next reading asks
			continue
		}
		last, answered := before[key]
		answered = answered && last.written.Equal(file.Written)
		if answered {
			r.answers[key] = last
		}
		switch {
		case key.Kind == registry.KindCheck && (file.ServiceID == "" || local.Agent.Service(file.ServiceID) != nil):
			if !answered {
				checks = append(checks, file)
			}
		case !answered:
			ofServices = append(ofServices, file)
		case last.leftover && askedAgain < manyLookups: // a hidden service too is unknown during a reload
			ofServices = append(ofServices, file)
			askedAgain++
		}
	}
	r.askForServices(ctx, token, ofServices)
	r.askForChecks(ctx, token, o.Node, checks)

	local.Leftovers = make(map[registry.Key]bool, len(r.answers))
	for key, a := range r.answers {
		local.Leftovers[key] = a.leftover
	}
}

// askForServices takes the files of unlisted services, and of the checks of such services.
func (r *Reader) askForServices(ctx context.Context, token secret.Token, files []*registry.Entry) {
	held, errs := make([]bool, len(files)), make([]error, len(files))
	task.ForEach(files, Parallel, func(i int, file *registry.Entry) {
		held[i], errs[i] = r.Consul.Holds(ctx, token, cmp.Or(file.ServiceID, file.ID))
	})
	for i, file := range files {
		switch {
		case errors.Is(errs[i], consul.ErrDenied):
			r.answers[file.Key] = answer{written: file.Written}
		case held[i]: // it has come since the lists were read
			delete(r.answers, file.Key)
		case errs[i] == nil:
			r.answers[file.Key] = answer{written: file.Written, leftover: true}
		}
	}
}

// askForChecks reads the lists again, since a check cannot be asked for by ID, and may have been registered
// after they were read. The agent shows a check to whoever may see its service, or else its node.
func (r *Reader) askForChecks(ctx context.Context, token secret.Token, nodeName string, files []*registry.Entry) {
	if len(files) == 0 {
		return
	}
	agent, err := r.Consul.AgentView(ctx, token)
	if err != nil {
		return
	}
	seesNode := sync.OnceValues(func() (bool, error) { return r.seesNode(ctx, token, nodeName) })
	for _, file := range files {
		switch {
		case agent.Has(file.Key):
		case agent.Service(file.ServiceID) != nil:
			r.answers[file.Key] = answer{written: file.Written, leftover: true}
		case file.ServiceID == "":
			if sees, err := seesNode(); err == nil {
				r.answers[file.Key] = answer{written: file.Written, leftover: sees}
			}
		}
	}
}
