package gateway

import (
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"
)

func TestABadKeyFileAtTheStartGrantsNothingUntilItIsMended(t *testing.T) {
	for _, content := range []string{
		"", " \r\n", "secret-short", testKey + "\nsecret-short", "secret with spaces in it", "secret,with,commas,in,it",
	} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, nil)
			path := writeKeys(t, r.backend.Load().KeyFile, content)
			r.keys = newKeyring()
			if faults := r.KeyFaults(); len(faults) != 1 || strings.Contains(faults[0].Message, "secret") {
				t.Errorf("%q: the faults are %v", content, faults)
			}
			if answer := r.get("/v1/kv/a"); answer.status != http.StatusServiceUnavailable || len(r.take()) > 0 {
				t.Errorf("%q: %v", content, answer)
			}
			writeKeys(t, path, testKey)
			if r.get("/v1/kv/a").status != http.StatusOK || len(r.KeyFaults()) > 0 {
				t.Errorf("%q: the key does not work once the file is mended", content)
			}
		})
	}
}

func TestKeysChangeWithAnOverlap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const next = "the-next-key-0123456789"
		r := newRig(t, nil)
		path := r.backend.Load().KeyFile
		works := func(key string) bool {
			return r.ask(t.Context(), http.MethodGet, "/v1/kv/a", http.Header{tokenHeader: {key}}, "").header.Get(OutcomeHeader) == string(lent)
		}
		for _, step := range []struct {
			content   string
			old, next bool
		}{
			{"\uFEFF  " + testKey + " \r\n\r\n\t\"" + next + "\"\r\n", true, true},
			{"", true, true},
			{next, false, true},
			{"short\n" + testKey, false, true},
		} {
			writeKeys(t, path, step.content)
			if works(testKey) != step.old || works(next) != step.next {
				t.Errorf("after %q the old key works: %t, and the new: %t", step.content, works(testKey), works(next))
			}
		}
		if err := os.Remove(path); err != nil || !works(next) {
			t.Errorf("without the file the key is lost (%v)", err)
		}
	})
}

func TestNoTokenPassesBeforeTheKeyIsKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		path := r.backend.Load().KeyFile
		r.keys = newKeyring()
		if err := os.Remove(path); err != nil {
			t.Fatal(err)
		}
		if answer := r.get("/v1/kv/a"); answer.status != http.StatusServiceUnavailable || len(r.take()) > 0 {
			t.Errorf("without a key file: %v", answer)
		}
		writeKeys(t, path, testKey)
		if r.get("/v1/kv/a").status != http.StatusOK {
			t.Error("the key does not work once it is there")
		}
	})
}
