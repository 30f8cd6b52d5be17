package cluster

// ConsulCommand runs the consul program against a server with the root token, as
// an operator would, and expects success. It returns what was printed.
func (c *Cluster) ConsulCommand(args ...string) string {
	c.t.Helper()
	consul, err := consulTool()
	c.must(err)
	cmd := c.serverCommand(consul.path, args...)
	cmd.Env = append(cmd.Env, "CONSUL_HTTP_ADDR="+c.Server().URL, "CONSUL_HTTP_TOKEN="+c.Root)
	log := c.unique("consul-command") + ".log"
	if code := c.spawnLogged(cmd, log).Wait(); code != 0 {
		c.t.Fatalf("consul %v exited with %d: %s", args, code, c.ReadFile(c.Path(log)))
	}
	return c.ReadFile(c.Path(log))
}
