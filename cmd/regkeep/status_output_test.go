package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"regkeep/agent/control"
	"regkeep/integration/cluster"
	"regkeep/registry/intent"
)

func TestStatusShowsOneFaultAmong200ServicesOnItsFirstScreen(t *testing.T) {
	n := newStandInNode(t)
	for i := range 200 {
		id := fmt.Sprintf("_nomad-task-%s-group-web-%d-http", cluster.UUID(), i)
		n.put("/v1/agent/service/register", cluster.JSON{"ID": id, "Name": "web"})
	}
	own := n.token
	n.token = n.mint()
	n.put("/v1/agent/service/register", cluster.JSON{"ID": "the-fault", "Name": "db"})
	n.consul.Revoke(n.token.Secret)
	n.token = own
	n.startDaemon("-token-file", n.tokenFile)
	n.waitStatus("the fault is seen", func(s cluster.Status) bool { return s.Entry("the-fault").State == "stranded" })

	result := n.ask("status")
	lines := strings.Split(result.Stdout, "\n")
	top := strings.Join(lines[:10], "\n")
	if result.Code != exitProblems || len(lines) > 30 || !strings.HasPrefix(top, "PROBLEM: 1 thing") ||
		!strings.Contains(top, "the-fault") || !strings.Contains(top, "Next: ") || !strings.Contains(result.Stdout, "1 unprotected") {
		t.Errorf("status: %s", result)
	}
	for _, line := range lines {
		if len(line) > screenWidth {
			t.Errorf("this line is too wide: %s", line)
		}
	}
	if all := n.ask("status", "-all").Stdout; strings.Count(all, "service _nomad-task-") != 200 {
		t.Errorf("status -all: %s", all)
	}
}

func TestLogChoosesEventsAndFollows(t *testing.T) {
	n := newStandInNode(t)
	for _, id := range []string{"web-1", "web-2", "db"} {
		n.put("/v1/agent/service/register", cluster.JSON{"Name": id})
	}
	n.startDaemon("-token-file", n.tokenFile)
	rotate := func() {
		n.WriteFile(n.tokenFile, n.mint().Secret)
		if result := n.ask("rotate"); result.Code != 0 {
			t.Fatal(result)
		}
	}
	rotate()
	for flags, moves := range map[string]int{
		"-n 0": 3, "-id web-*": 2, "-id web-* -n 1": 1, "-id db -id web-1 -since 1h": 2, "-id absent": 0,
		"-since " + time.Now().Add(time.Hour).Format(time.RFC3339): 0, "-since 2020-01-31": 3,
	} {
		if result := n.ask("log", strings.Fields(flags)...); result.Code != 0 || strings.Count(result.Stdout, "Z  move ") != moves {
			t.Errorf("%s: %s", flags, result)
		}
	}
	n.ask("log", "-since", "yesterday").WantOneMessage(t, exitUsage, "such as 90m")

	var out sharedText
	ended := make(chan int)
	go func() {
		ended <- run(t.Context(), []string{"log", "-state-dir", n.stateDir, "-f", "-json", "-id", "db"}, console{&out, &out})
	}()
	t.Cleanup(func() {
		if code := <-ended; code != exitOK {
			t.Errorf("log -f ended with %d: %s", code, &out)
		}
	})
	for want := 2; want <= 3; want++ {
		rotate()
		cluster.Eventually(t, "each move is printed once", func() error {
			moves := 0
			for line := range strings.Lines(out.String()) {
				var event intent.Event
				if json.Unmarshal([]byte(line), &event) == nil && event.Action == "move" {
					moves++
				}
			}
			if moves != want {
				return fmt.Errorf("it has printed %s", &out)
			}
			return nil
		})
	}
}

func TestTheManPageHasEveryCommandAndFlag(t *testing.T) {
	page := newTerminal(t).regkeep("init", "man").Stdout
	for _, cmd := range rootCommand(console{}).Commands {
		if !strings.Contains(page, `.SS \&regkeep `+strings.ReplaceAll(cmd.Name, "-", `\-`)) {
			t.Errorf("it lacks %s", cmd.Name)
		}
	}
	if !strings.Contains(page, `.B \&\-since TIME`) || !strings.Contains(page, `regkeep setup node`) {
		t.Errorf("it lacks a flag or a sub-command:\n%s", page)
	}
}

func TestOnlyAStepIsShownAsTheNextStep(t *testing.T) {
	for message, want := range map[string]string{
		"the file is missing; check its path":                    "check its path",
		"the token is weak; it needs a rule; add it":             "add it",
		"the token is weak; add a rule; this ends in an hour":    "add a rule; this ends in an hour",
		"the catalog has it as passing; its owner is locked out": "",
		"no clause follows":                                      "",
	} {
		if trouble, step := splitStep(message); step != want || strings.TrimSuffix(trouble+"; "+step, "; ") != message {
			t.Errorf("%q gives %q and the step %q", message, trouble, step)
		}
	}
}

func TestIdleRetiringTokensDoNotHideTheOneWithTheEntries(t *testing.T) {
	tokens := slices.Repeat([]control.TokenStatus{{State: "retiring", Role: "idle"}}, mostTokens)
	tokens = append(tokens, control.TokenStatus{State: "current", Role: "busy", Entries: 6}, control.TokenStatus{State: "dead", Role: "broken"})
	var out strings.Builder
	if err := show(console{out: &out}, false, tokens, printSomeTokens); err != nil {
		t.Fatal(err)
	}
	if rows := strings.Split(strings.TrimSpace(out.String()), "\n"); !strings.HasSuffix(rows[1], "broken") || !strings.HasSuffix(rows[2], "busy") {
		t.Errorf("got %s", &out)
	}
}
