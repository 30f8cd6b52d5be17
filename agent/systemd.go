package agent

import (
	"context"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"regkeep/tokens/wait"
)

// stuckAfter is well above the longest that a step takes while servers time out.
const stuckAfter = 5 * time.Minute

// notify does nothing outside systemd.
func (d *daemon) notify(state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		d.logger.Debug("could not notify systemd", "error", err)
	}
}

// alive is about the process alone: an outage elsewhere is no reason to restart it.
func (d *daemon) alive() bool { return time.Since(*d.beat.Load()) < stuckAfter }

func (d *daemon) feedWatchdog(ctx context.Context) {
	interval, err := systemd.SdWatchdogEnabled(false)
	if err != nil {
		d.logger.Warn("the systemd watchdog's settings are not valid", "error", err)
	}
	for interval > 0 && wait.Sleep(ctx, interval/2) {
		if d.alive() {
			d.notify(systemd.SdNotifyWatchdog)
		}
	}
}
