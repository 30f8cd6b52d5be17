package secret

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTokenNeverPrints(t *testing.T) {
	token := New("hunter2")
	holder := struct {
		Open   Token
		closed Token
	}{token, token}
	encoded, err := json.Marshal(holder)
	if err != nil {
		t.Fatal(err)
	}
	out := fmt.Sprintf("%v %+v %#v %s %q %s", holder, holder, holder, token, &token, encoded)
	if strings.Contains(out, "hunter2") {
		t.Errorf("the token shows in %s", out)
	}
	if token != New("hunter2") || token.Reveal() != "hunter2" {
		t.Error("equal tokens must compare equal and keep their value")
	}
}

func TestReadFileAsPeopleSaveIt(t *testing.T) {
	read := func(content string) (Token, error) {
		path := filepath.Join(t.TempDir(), "token")
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		return ReadFile(path)
	}
	for _, content := range []string{"abc", "abc\n", "\ufeffabc\r\n", " \tabc \n\n", `"abc"`, "\xff\xfea\x00b\x00c\x00\r\x00\n\x00"} {
		if got, err := read(content); err != nil || got != New("abc") {
			t.Errorf("%q: got %q, %v", content, got.Reveal(), err)
		}
	}
	if _, err := read(" \r\n"); !errors.Is(err, ErrEmpty) {
		t.Errorf("blank file: got %v", err)
	}
	for _, content := range []string{"hunter2\nhunter3", "token = hunter2", strings.Repeat("hunter2", 4000)} {
		if _, err := read(content); err == nil || strings.Contains(err.Error(), "hunter") {
			t.Errorf("%.20q: got %v, want an error without the content", content, err)
		}
	}
}

func TestReadFileNamesAWrongForm(t *testing.T) {
	path := filepath.Join(t.TempDir(), "token")
	for content, want := range map[string]string{
		"CONSUL_HTTP_TOKEN=hunter2\n": "NAME=value", `export VAULT_TOKEN="hunter2"`: "NAME=value", "secret_id=hunter2": "NAME=value",
		`token = "hunter2"`: "NAME=value", "SecretID:    hunter2": "NAME: value", "X-Consul-Token: hunter2": "NAME: value",
		`{"SecretID":"hunter2"}`: "JSON",
		"aHVudGVyMg==":           "", "a_token_in_base64=": "", "hvs.hunter2": "",
	} {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		_, err := ReadFile(path)
		if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter")) {
			t.Errorf("%q: got %v, want %q", content, err, want)
		}
	}
}
