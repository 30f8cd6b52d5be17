package logs

import (
	"errors"
	"strings"
	"testing"
)

func TestALogRecordIsOneLine(t *testing.T) {
	long := strings.Repeat("x", 100_000)
	for _, asJSON := range []bool{false, true} {
		var out strings.Builder
		logger := New(&out, "info", asJSON)
		logger.With("node", "a\nb").Warn("failed", "id", long, "error", errors.New("c\nd"), "ids", []string{"e\nf"})
		logger.StandardLogger(nil).Print("g\nh")
		got := out.String()
		if strings.Count(got, "\n") != 2 || strings.Contains(got, long) != asJSON || !strings.Contains(got, `c\nd`) {
			t.Errorf("with JSON %t the log is %.2000q", asJSON, got)
		}
	}
}
