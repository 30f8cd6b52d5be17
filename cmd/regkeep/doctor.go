package main

import (
	"context"
	"errors"

	"github.com/urfave/cli/v3"

	"regkeep/agent/config"
	"regkeep/agent/doctor"
)

func doctorCommand(c console) *cli.Command {
	bound := bindSettings(config.Doctor)
	return &cli.Command{
		Name: "doctor", Usage: "Check the set-up and the tokens' rights, and list entries that need help",
		Description: `
Run this first. It needs no daemon and changes nothing in Consul. It takes the
daemon's settings, and says what is wrong and how to mend it. Exits 3 if there are
problems, and 1 if a check could not be made; warnings alone exit 0.

Examples:
  CONSUL_HTTP_TOKEN=... regkeep doctor
  regkeep doctor -config /etc/regkeep/regkeep.hcl -json`,
		Flags: bound.flags,
		Action: bound.action(func(ctx context.Context, _ *cli.Command, settings *config.Settings) error {
			report, err := doctor.Run(ctx, settings, c.logger(settings))
			if err != nil {
				return usageError{err}
			}
			if ctx.Err() != nil {
				return errors.New("interrupted")
			}
			switch err := show(c, settings.JSON, report, printDiagnosis); {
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

func printDiagnosis(p printer, report *doctor.Report) {
	for _, f := range report.Findings {
		p.row(string(f.Level), f.Check, f.Message)
		if f.Remedy != "" {
			p.row("", "", "Remedy: "+f.Remedy)
		}
	}
	p.line("\n%s, %s.", counted(report.Count(doctor.Problem)+report.Count(doctor.Failed), "problem", "problems"),
		counted(report.Count(doctor.Warning), "warning", "warnings"))
	if unknown := report.Count(doctor.Unknown); unknown > 0 {
		p.line("%s could not be made.", counted(unknown, "check", "checks"))
	}
}
