package cluster

import (
	"io"
	"net"
	"slices"
	"sync"
)

const rpcPort = "18300"

// network carries Raft and the agents' calls to the servers of a cluster with [Options.Partitions].
// Gossip does not pass through it.
type network struct {
	mu         sync.Mutex
	partitions []*partition
}

type partition struct {
	side   []string // the addresses on one side
	healed chan struct{}
}

// Partition cuts some agents off from all the others. Connections stay open and carry nothing, as when
// packets are dropped. Gossip still passes, so nobody is taken for failed. heal may be called more than once.
func (c *Cluster) Partition(agents ...*Agent) (heal func()) {
	p := &partition{healed: make(chan struct{})}
	for _, a := range agents {
		p.side = append(p.side, a.rpcHost)
	}
	n := c.network
	n.mu.Lock()
	defer n.mu.Unlock()
	n.partitions = append(n.partitions, p)
	heal = sync.OnceFunc(func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.partitions = slices.DeleteFunc(slices.Clone(n.partitions), func(other *partition) bool { return other == p })
		close(p.healed)
	})
	c.t.Cleanup(heal)
	return heal
}

func (n *network) current() []*partition {
	if n == nil {
		return nil
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.partitions
}

func (a *Agent) isCutOff() bool {
	return slices.ContainsFunc(a.c.network.current(), func(p *partition) bool { return slices.Contains(p.side, a.rpcHost) })
}

// relayTo moves a server's RPC port to another address, and takes its place at the address that the server advertises.
func (c *Cluster) relayTo(server *Agent) {
	c.t.Helper()
	server.rpcHost = c.ClaimHost()
	listener, err := net.Listen("tcp", net.JoinHostPort(server.Host, rpcPort))
	c.must(err)
	c.t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			caller, err := listener.Accept()
			if err != nil {
				return
			}
			go c.network.relay(caller, server.rpcHost)
		}
	}()
}

// relay knows the caller by its address: Consul dials from the one that it is bound to.
func (n *network) relay(caller net.Conn, to string) {
	from := caller.RemoteAddr().(*net.TCPAddr).IP.String()
	defer caller.Close()
	server, err := net.Dial("tcp", net.JoinHostPort(to, rpcPort))
	if err != nil {
		return
	}
	defer server.Close()
	// Each way ends by itself: a request for a snapshot is ended before its answer comes.
	pass := func(receiver, sender net.Conn) {
		_, _ = io.Copy(link{receiver, n, from, to}, sender)
		_ = receiver.(*net.TCPConn).CloseWrite()
	}
	var ways sync.WaitGroup
	ways.Go(func() { pass(caller, server) })
	pass(server, caller)
	ways.Wait()
}

// link holds back what is written while a partition stands between two addresses.
type link struct {
	receiver io.Writer
	network  *network
	from, to string
}

func (l link) Write(data []byte) (int, error) {
	for _, p := range l.network.current() {
		if slices.Contains(p.side, l.from) != slices.Contains(p.side, l.to) {
			<-p.healed
		}
	}
	return l.receiver.Write(data)
}
