package gateway

import (
	"net"
	"net/http"
	"os"
	"testing"
)

func TestCallersOfASocketWithoutAGatewayAreTurnedAway(t *testing.T) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	passed, err := listener.File()
	if err != nil {
		t.Fatal(err)
	}
	stop := TurnAway([]*os.File{passed})
	defer stop()
	resp, err := http.Get("http://" + listener.Addr().String() + "/v1/status/leader")
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusServiceUnavailable {
		t.Errorf("got %s", resp.Status)
	}
}
