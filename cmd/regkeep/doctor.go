package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/doctor"
	"regkeep/tokens"
)

func doctorCommand(c console) *cli.Command { return doctorCommandFor(c, fleetSettings) }

// doctorCommandFor takes the path at which a node that is set up has its settings.
func doctorCommandFor(c console, installed string) *cli.Command {
	bound := bindSettings(config.Doctor)
	var all bool
	return &cli.Command{
		Name: "doctor", Usage: "Check the set-up and the tokens' rights, and list entries that need help",
		Description: `
Run this first. It needs no daemon and changes nothing in Consul. It takes the
daemon's settings, and says what is wrong and how to mend it. Exits 3 if there are
problems, and 1 if a check could not be made; warnings alone exit 0.
With no -config and no Consul token, it reads ` + installed + ` if that exists.

Examples:
  CONSUL_HTTP_TOKEN=... regkeep doctor
  regkeep doctor -config /etc/regkeep/regkeep.hcl -json`,
		Flags: bound.with(switchFlag("all", &all, "also show the checks that passed")),
		Before: func(ctx context.Context, cmd *cli.Command) (context.Context, error) {
			if _, err := os.Stat(installed); isGivenTokens(cmd) || errors.Is(err, fs.ErrNotExist) {
				return ctx, nil
			}
			_, _ = fmt.Fprintf(c.err, "Using the settings in %s, since no -config and no token was given.\n", installed)
			return ctx, cmd.Set("config", installed)
		},
		Action: bound.action(func(ctx context.Context, _ *cli.Command, settings *config.Settings) error {
			report, err := doctor.Run(ctx, settings, c.logger(settings))
			if err != nil {
				return usageError{err}
			}
			if ctx.Err() != nil {
				return errors.New("interrupted")
			}
			describe := func(p printer, report *doctor.Report) { printDiagnosis(p, report, all) }
			switch err := show(c, settings.JSON, report, describe); {
			case err != nil:
				return err
			case report.Count(doctor.Failed) > 0:
				return errors.New("a server gave no usable answer, so not everything was checked")
			case report.Count(doctor.Problem) > 0:
				return errProblems
			case report.Count(doctor.Unknown) > 0:
				return errors.New("not everything could be checked; the findings marked unknown say why")
			}
			return nil
		}),
	}
}

// isGivenTokens reports whether a flag or a variable says where Consul tokens come from.
func isGivenTokens(cmd *cli.Command) bool {
	flags := []string{"config", "config-dir"}
	for _, kind := range tokens.SourceKinds() {
		for _, key := range kind.Keys {
			flags = append(flags, key.Name, "cleanup-"+key.Name)
		}
	}
	inEnvironment := strings.TrimSpace(os.Getenv("CONSUL_HTTP_TOKEN") + os.Getenv("CONSUL_HTTP_TOKEN_FILE"))
	return inEnvironment != "" || slices.ContainsFunc(flags, cmd.IsSet)
}

// mergeCauses makes one finding of those that say the same thing about several tokens.
func mergeCauses(findings []doctor.Finding) (merged []doctor.Finding) {
	causeOf := func(f doctor.Finding) doctor.Finding {
		if f.Role == "" || f.Level == doctor.OK {
			return f
		}
		cause := strings.TrimPrefix(f.Message, "the "+f.Role+" token: ")
		return doctor.Finding{Level: f.Level, Message: cause, Remedy: f.Remedy}
	}
	for _, alike := range groupBy(findings, causeOf) {
		var checks, roles []string
		for _, f := range alike {
			checks = append(checks, f.Check)
			if !slices.Contains(roles, f.Role) {
				roles = append(roles, f.Role)
			}
		}
		last := len(roles) - 1
		if last == 0 {
			merged = append(merged, alike...)
			continue
		}
		one := causeOf(alike[0])
		one.Check = strings.Join(slices.Compact(slices.Sorted(slices.Values(checks))), ", ")
		one.Message = fmt.Sprintf("the %s and %s tokens: %s", strings.Join(roles[:last], ", "), roles[last], one.Message)
		merged = append(merged, one)
	}
	return merged
}

func printDiagnosis(p printer, whole *doctor.Report, all bool) {
	report := doctor.Report{Findings: mergeCauses(whole.Findings)}
	problems, unseen := report.Count(doctor.Problem), report.Count(doctor.Failed)+report.Count(doctor.Unknown)
	p.verdict(problems > 0, unseen > 0, "%s, %s, and %s that could not be made.", counted(problems, "problem", "problems"),
		counted(report.Count(doctor.Warning), "warning", "warnings"), counted(unseen, "check", "checks"))
	ofLevel := func(level doctor.Level) []doctor.Finding {
		return slices.DeleteFunc(slices.Clone(report.Findings), func(f doctor.Finding) bool { return f.Level != level })
	}
	for _, level := range []doctor.Level{doctor.Failed, doctor.Problem, doctor.Unknown, doctor.Warning} {
		for _, alike := range groupBy(ofLevel(level), func(f doctor.Finding) [2]string { return [2]string{f.Check, f.Remedy} }) {
			p.line("\n%s (%s)", alike[0].Check, string(level))
			for _, f := range alike {
				p.wrap(2, "%s", f.Message)
			}
			if alike[0].Remedy != "" {
				p.next(2, alike[0].Remedy)
			}
		}
	}
	passed := ofLevel(doctor.OK)
	if !all {
		p.line("\n%s; -all shows them.", counted(len(passed), "check passed", "checks passed"))
		return
	}
	p.line("\nPassed:")
	for _, f := range passed {
		p.wrap(2, "%s: %s", f.Check, f.Message)
	}
}
