package cluster

// ServerPrograms returns the paths of consul, vault and nomad by name, for a
// test that uses their command lines.
func (s *Sandbox) ServerPrograms() map[string]string {
	s.t.Helper()
	paths := map[string]string{}
	for name, find := range map[string]func() (tool, error){"consul": consulTool, "vault": vaultTool, "nomad": nomadTool} {
		found, err := find()
		s.must(err)
		paths[name] = found.path
	}
	return paths
}

// Credential returns the token that the client presents.
func (c Client) Credential() string { return c.token }
