package integration

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"regkeep/integration/cluster"
	"regkeep/tokens/problem"
)

func TestRunbookHasEveryAlertAndCode(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	runbook := regexp.MustCompile(`\[([^]]+)\]\([^)]+\)`).ReplaceAllString(s.ReadFile("../docs/runbook.md"), "$1")
	var alerts []string
	var kinds []problem.Kind
	for _, row := range regexp.MustCompile("(?m)^\\| `([\\w-]+)` \\| (.+) \\| (.+) \\|$").FindAllStringSubmatch(runbook, -1) {
		if strings.HasPrefix(row[1], "Regkeep") {
			alerts = append(alerts, row[1])
		} else {
			kinds = append(kinds, problem.Kind{Code: problem.Code(row[1]), Meaning: row[2], Remedy: row[3]})
		}
	}
	var printed []string
	for _, match := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(s.Init("alerts"), -1) {
		printed = append(printed, match[1])
	}
	wantSameRows(t, alerts, printed)
	wantSameRows(t, kinds, problem.Kinds())
}

func wantSameRows[Row comparable](t *testing.T, inRunbook, inCode []Row) {
	t.Helper()
	for _, row := range inCode {
		if !slices.Contains(inRunbook, row) {
			t.Errorf("docs/runbook.md lacks %+v", row)
		}
	}
	for _, row := range inRunbook {
		if !slices.Contains(inCode, row) {
			t.Errorf("only docs/runbook.md has %+v", row)
		}
	}
}
