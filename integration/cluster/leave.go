package cluster

// Leave does what `consul leave` does, and waits until the agent has ended.
func (a *Agent) Leave() {
	a.t.Helper()
	a.Put("/v1/agent/leave", nil)
	a.process.Wait()
}
