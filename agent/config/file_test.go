package config

import (
	"strings"
	"testing"
)

func TestEmptyFileIsRefused(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, "c", "\ufeff \r\n")
	if _, err := bind(t, Agent, "-config c").Load(func(string) string { return "" }); err == nil || !strings.Contains(err.Error(), "is empty") {
		t.Errorf("got %v", err)
	}
}
