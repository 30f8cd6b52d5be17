package gateway

import (
	"net"
	"os"
	"testing"
)

func TestASocketIsPrivateAndReplacesOnlyAStaleOne(t *testing.T) {
	t.Chdir(t.TempDir()) // keeps the path short enough
	first, err := Listen("unix://socket", nil)
	if err != nil {
		t.Fatal(err)
	}
	if info, err := os.Stat("socket"); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the socket is %v, %v", info, err)
	}
	for _, taken := range []string{"socket", writeKeys(t, "file", "content")} {
		if _, err := Listen("unix://"+taken, nil); err == nil {
			t.Errorf("%s was replaced", taken)
		}
	}
	first.(*net.UnixListener).SetUnlinkOnClose(false)
	_ = first.Close()
	second, err := Listen("unix://socket", nil)
	if err != nil {
		t.Fatal(err)
	}
	_ = second.Close()
}
