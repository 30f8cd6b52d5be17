package gateway

import (
	"net/http"
	"os"
	"path/filepath"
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
			path := writeKeys(t, r.team.KeyFile, content)
			r.restart()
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

func TestNoTokenPassesBeforeTheKeyIsKnown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, nil)
		path := r.team.KeyFile
		if err := os.Remove(path); err != nil {
			t.Fatal(err)
		}
		r.restart()
		if answer := r.get("/v1/kv/a"); answer.status != http.StatusServiceUnavailable || len(r.take()) > 0 {
			t.Errorf("without a key file: %v", answer)
		}
		writeKeys(t, path, testKey)
		if r.get("/v1/kv/a").status != http.StatusOK {
			t.Error("the key does not work once it is there")
		}
	})
}

func TestCommentsAreNoKeys(t *testing.T) {
	for _, content := range []string{
		"\uFEFF  " + testKey + " \r\n\r\n",
		"# Nomad's key, café\n\t\"" + testKey + "\"",
		testKey + " # since May",
		testKey + "\u00a0#since-May",
		"####################\n--------------------\n" + testKey,
		"#old-0123456789abcdef\n  //old-0123456789abcdef\n;old-0123456789abcdef\n" + testKey,
	} {
		keys, err := ReadKeys(writeKeys(t, filepath.Join(t.TempDir(), "key"), content))
		if len(keys) != 1 || !keys.has(testKey) {
			t.Errorf("%q gives %d keys (%v)", content, len(keys), err)
		}
	}
	const marked = "a#b;c//0123456789abcdef"
	if keys, err := ReadKeys(writeKeys(t, filepath.Join(t.TempDir(), "key"), marked)); !keys.has(marked) {
		t.Errorf("a key was cut at a mark inside it (%v)", err)
	}
}
