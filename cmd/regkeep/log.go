package main

import (
	"cmp"
	"context"
	"errors"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/control"
	"regkeep/reconcile/scope"
	"regkeep/registry/intent"
	"regkeep/tokens/wait"
)

const wholeHistory = math.MaxInt32

func logCommand(c console) *cli.Command {
	bound := bindSettings(config.Client)
	var filter eventFilter
	var follow bool
	return &cli.Command{
		Name: "log", Usage: "Show what regkeep did, and why",
		Description: `
Prints the history, oldest first: through the daemon if it runs, else from the file.

Examples:
  regkeep log -n 20
  regkeep log -id 'web-*' -since 2h
  regkeep log -state-dir /var/lib/regkeep -f -json`,
		Flags: bound.with(
			&cli.IntFlag{Name: "n", Usage: "print only the last `N` events", Validator: func(n int) error {
				if n < 0 {
					return errors.New("give a number of events, such as 20")
				}
				return nil
			}},
			textFlag("id", collect(&filter.ids), "only events whose entry, token, accessor or token's name matches `GLOB`; repeatable"),
			textFlag("since", filter.setSince, "only events since `TIME`: such as 2h, 2026-01-31 or 2026-01-31T09:00:00Z"),
			switchFlag("f", &follow, "go on printing new events until interrupted; with -json, one on each line"),
		),
		Action: bound.action(func(ctx context.Context, cmd *cli.Command, settings *config.Settings) error {
			client := control.Client{StateDir: settings.StateDir}
			events, err := client.History(ctx, wholeHistory)
			if err != nil {
				return err
			}
			chosen := filter.choose(events)
			chosen = chosen[max(0, len(chosen)-cmp.Or(cmd.Int("n"), wholeHistory)):]
			if !follow {
				return show(c, settings.JSON, history{chosen}, func(p printer, h history) {
					if len(h.Events) == 0 {
						p.line("The history has no such event.")
					}
					printEvents(p, h.Events)
				})
			}
			for err == nil {
				if err := streamEvents(c, settings.JSON, chosen); err != nil || !wait.Sleep(ctx, wait.Beat) {
					return err
				}
				var news []intent.Event
				news, err = eventsAfter(ctx, client, events)
				chosen = filter.choose(news)
				if len(news) > 0 {
					events = news
				}
			}
			if ctx.Err() != nil {
				return nil
			}
			return err
		}),
	}
}

type history struct {
	Events []intent.Event `json:"events"`
}

type eventFilter struct {
	ids   scope.Globs
	since time.Time
}

func (f *eventFilter) setSince(value string) error {
	value = strings.TrimSpace(value)
	if ago, err := config.ParseDuration(value); err == nil && ago > 0 {
		f.since = time.Now().Add(-ago)
		return nil
	}
	for _, layout := range []string{time.RFC3339, time.DateTime, time.DateOnly} {
		if at, err := time.ParseInLocation(layout, value, time.Local); err == nil {
			f.since = at
			return nil
		}
	}
	return errors.New("give a time ago, such as 90m or 2d, or a time, such as 2026-01-31 or 2026-01-31T09:00:00Z")
}

// defaultCheckID is how Consul names a check after its service.
var defaultCheckID = regexp.MustCompile(`^service:(.+?)(:\d+)?$`)

func (f *eventFilter) choose(events []intent.Event) []intent.Event {
	return slices.DeleteFunc(append([]intent.Event{}, events...), func(e intent.Event) bool {
		service := e.ID
		if match := defaultCheckID.FindStringSubmatch(e.ID); match != nil {
			service = match[1]
		}
		chosen := len(f.ids) == 0 || f.ids.Match(e.ID, service, string(e.Token), e.Accessor, e.Role)
		return !chosen || e.Time.Before(f.since)
	})
}

// eventsAfter returns what has come after the last of the seen events. It goes by their order, since a clock can step back.
func eventsAfter(ctx context.Context, client control.Client, seen []intent.Event) (events []intent.Event, err error) {
	const asARule = 100
	for _, n := range []int{asARule, wholeHistory} {
		events, err = client.History(ctx, n)
		if err != nil {
			return nil, err
		}
		if len(seen) == 0 {
			continue
		}
		last := seen[len(seen)-1]
		for i, e := range slices.Backward(events) {
			if e.Time.Equal(last.Time) && e.Action == last.Action && e.ID == last.ID {
				return events[i+1:], nil
			}
		}
	}
	return events, nil
}

func streamEvents(c console, asJSON bool, events []intent.Event) error {
	if !asJSON {
		return show(c, false, events, printEvents)
	}
	for _, e := range events {
		if err := writeJSON(c.out, e, ""); err != nil {
			return err
		}
	}
	return nil
}

// printEvents gives each event one line, so that grep finds the whole of it.
func printEvents(p printer, events []intent.Event) {
	for _, e := range events {
		subject := strings.TrimSpace(e.Kind + " " + e.ID)
		if token := strings.TrimSpace(e.Role + " " + string(e.Token)); token != "" {
			subject += " (" + token + ")"
		}
		p.line("%s  %-8s %s: %s", e.Time.Format(time.RFC3339), e.Action, strings.TrimSpace(subject), e.Reason)
	}
}
