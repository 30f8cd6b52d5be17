//go:build soak

package chaos

import (
	"flag"
	"log"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"regkeep/integration/cluster"
)

var (
	seeds    = flag.String("seeds", "1", "seeds to run side by side, with commas between them")
	duration = flag.Duration("duration", 10*time.Minute, "how long each seed goes on starting rounds")
)

func TestMain(m *testing.M) {
	// A run mostly waits. A -parallel on the command line is parsed later, and wins.
	if err := flag.Set("test.parallel", "4"); err != nil {
		log.Fatal(err)
	}
	defer cluster.RemoveBuilds()
	m.Run()
}

func TestChaos(t *testing.T) {
	if deadline, ok := t.Deadline(); ok && time.Until(deadline) < *duration+5*time.Minute {
		t.Fatalf("a run of %s needs a -timeout at least five minutes longer", *duration)
	}
	for text := range strings.SplitSeq(*seeds, ",") {
		seed, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
		if err != nil {
			t.Fatalf("-seeds: %v", err)
		}
		t.Run("seed="+text, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, seed, nil)
			end := time.Now().Add(*duration)
			w.upgrade()
			w.startEnvoys()
			for time.Now().Before(end) {
				w.require(w.round(w.drawFaults()))
			}
			w.rest()
			w.summarise()
		})
	}
}

// The checker must notice a regkeep that does not do its job.
func TestChaosCheckerCanFail(t *testing.T) {
	w := newWorld(t, 1, map[string][]string{"client-1": {"-exclude", "*"}, "client-2": {"-gc=false"}})

	// It recovers as the round ends, which the catalog will show only for the twin.
	w.must(w.nodes[0].ownerOf("service/steady").flip(w.random))

	findings := w.round([]fault{{name: "upgrade regkeep at work", on: w.nodes[1], prepare: upgradeRegkeep}})

	for _, want := range []finding{{promise: frozen, node: "client-1"}, {promise: worseOff, node: "client-1"}, {promise: orphan, node: "client-2"}} {
		i := slices.IndexFunc(findings, func(f finding) bool { return f.promise == want.promise && f.node == want.node })
		if i < 0 {
			t.Fatalf("no %s on %s among %v", want.promise, want.node, findings)
		}
		t.Log("found, as it should be:", findings[i])
	}
}
