package doctor

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"regkeep/agent/control"
	"regkeep/reconcile/report"
	"regkeep/registry"
	"regkeep/tokens/secret"
)

// Some troubles show only over time, such as a fight over a row, and only the daemon
// knows which old tokens were its own. So doctor asks the daemon, if there is one.

// askDaemon returns the status of this node's daemon, or nil.
func (e *checker) askDaemon(ctx context.Context) *control.Status {
	dir := e.settings.StateDir
	status, err := control.Client{StateDir: dir}.Status(ctx)
	node := cmp.Or(e.self.Node, e.settings.Consul.NodeName)
	switch {
	case err == nil && (status.Node == "" || node == "" || strings.EqualFold(status.Node, node)):
		return status
	case err == nil:
		e.add(Unknown, "daemon", "the daemon in "+dir+" is that of the node "+status.Node, "give this node's -state-dir")
	case !errors.Is(err, control.ErrNotRunning):
		e.add(Unknown, "daemon", "the daemon was not asked: "+err.Error(), "")
	case exists(control.Path(dir)): // a daemon that stops in order removes it
		e.add(Problem, "daemon", "the daemon in "+dir+" has died, so nothing renews its leases or moves its entries",
			"read the end of its log; then "+startDaemon)
	case exists(filepath.Join(dir, "intent.db")):
		e.reportStopped(dir)
	}
	return nil
}

const startDaemon = "run `systemctl start regkeep`, or without systemd start regkeep agent"

// reportStopped gives only a warning, since scripts run doctor as a check before they start the daemon.
func (e *checker) reportStopped(dir string) {
	message := "the daemon in " + dir + " is stopped, so nothing renews its leases or moves its entries"
	if e.settings.Gateway != "" || e.settings.GatewayGRPC != "" {
		message += ", and the gateway's callers cannot reach Consul"
	}
	e.add(Warning, "daemon", message, startDaemon)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// handledEntries returns the entries that the daemon follows or is about to move, and those that it
// cannot move because of a withdrawal or a lost file. A dry pass knows none of that.
func handledEntries(status *control.Status) map[registry.Key]report.EntryStatus {
	handled := map[registry.Key]report.EntryStatus{}
	if status == nil || status.DryRun || !status.Ready {
		return handled
	}
	for _, entry := range status.Entries {
		// An entry without a detail is one in which the daemon has seen nothing wrong yet.
		followed := entry.InScope && entry.Detail != "" && (entry.State == report.StateOK || entry.State == report.StateMoving)
		if followed || entry.Withdrawn || status.Adopting && entry.Origin == report.OriginUnknown {
			handled[entry.Key] = entry
		}
	}
	return handled
}

// rolesOf returns the name of each of the daemon's tokens that entries can be on.
func rolesOf(status *control.Status) map[secret.Fingerprint]string {
	roles := map[secret.Fingerprint]string{}
	for _, token := range cmp.Or(status, &control.Status{}).Tokens {
		if token.Role != registry.CleanupRole {
			roles[token.Fingerprint] = token.Role
		}
	}
	return roles
}

// checkDaemon adds the daemon's problems that doctor has not found by itself.
func (e *checker) checkDaemon(status *control.Status) {
	if status == nil {
		return
	}
	found := slices.Clone(e.Findings)
	for _, problem := range status.Problems {
		same := func(f Finding) bool {
			return f.Check == string(problem.Code) && (f.Role == "" || f.Role == problem.Role) && (f.Level == Problem || f.Level == Failed)
		}
		if !slices.ContainsFunc(found, same) {
			e.addFor(problem.Role, Problem, string(problem.Code), "the daemon reports: "+problem.Message, "")
		}
	}
	switch {
	case !status.Troubled():
		e.add(OK, "daemon", "the daemon reports nothing wrong", "")
	case e.Count(Problem) == 0:
		e.add(Problem, "daemon", "the daemon is not ready, or has entries or orphans that need help", "regkeep status shows which")
	}
}
