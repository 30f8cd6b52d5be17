package integration

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"regkeep/agent/config"
	"regkeep/integration/cluster"
)

// submatches returns the first group of each match.
func submatches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

func TestManualLinksLeadSomewhere(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	pages, _ := filepath.Glob("../docs/*.md") // The pattern is well formed.
	linked := map[string]bool{}
	for _, page := range append(pages, "../README.md", "../CHANGELOG.md") {
		for _, link := range submatches(`\]\(([^)]+)\)`, s.ReadFile(page)) {
			name, anchor, _ := strings.Cut(link, "#")
			target := page
			if name != "" {
				target = filepath.Join(filepath.Dir(page), name)
			}
			linked[target] = linked[target] || page == "../README.md"
			anchors := []string{""}
			for _, heading := range submatches(`(?m)^#+ (.*)`, s.ReadFile(target)) {
				anchors = append(anchors, strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
			}
			if s.ReadFile(target) == "" || !slices.Contains(anchors, anchor) {
				t.Errorf("%s links to %s, which is not there", page, link)
			}
		}
	}
	for _, page := range pages {
		if !linked[page] {
			t.Errorf("the README does not link to %s", page)
		}
	}
}

func TestManualListsEveryCommand(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	table, _, _ := strings.Cut(s.ReadFile("../docs/commands.md"), "## JSON")
	listed := submatches("`(\\w+)`", strings.Join(submatches(`(?m)^\| (.*?) \|`, table), " "))
	served := submatches(`(?m)^  (\w+)  `, s.Regkeep("-h").Stdout)
	slices.Sort(listed)
	slices.Sort(served)
	if len(served) == 0 || !slices.Equal(listed, served) {
		t.Errorf("docs/commands.md has %v, and regkeep %v", listed, served)
	}
}

func TestManualSetsUpWithTheSettingsThatInitPrints(t *testing.T) {
	t.Parallel()
	s := cluster.NewSandbox(t)
	inForce := func(text string) []string {
		settings, err := loadSettings(config.Agent,
			[]string{"-config", s.WriteFile("regkeep.hcl", text), "-node-name", "n"}, nil)
		if err != nil {
			t.Fatalf("%v, in:\n%s", err, text)
		}
		lines := keysInForce(settings)
		for _, token := range settings.Tokens() {
			for _, line := range asLines(blockInForce(token)) {
				lines = append(lines, token.Name+": "+line)
			}
		}
		return slices.Sorted(slices.Values(lines))
	}
	guide := manualBlocks(t, "setup.md", "1. Write the settings", "hcl")[0]
	if diff := cmp.Diff(inForce(s.Init("config")), inForce(guide)); diff != "" {
		t.Errorf("the settings differ (-init +manual):\n%s", diff)
	}
	inForce(regexp.MustCompile(`vault_\w+_id_file.*`).ReplaceAllString(guide, "") +
		manualBlocks(t, "setup.md", "Other logins", "hcl")[0])
}
