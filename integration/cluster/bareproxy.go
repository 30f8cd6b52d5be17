package cluster

// StartBareProxy starts a reverse proxy that, like the gateway, is a process of
// its own. It returns the proxy's address without waiting for it to listen.
func (s *Sandbox) StartBareProxy(upstream string, mode ...string) string {
	s.t.Helper()
	binary, err := build("./integration/bareproxy", false)
	s.must(err)
	address := s.ClaimHost() + ":18502"
	s.StartBinary(binary, nil, append([]string{address, upstream}, mode...)...)
	return address
}
