// Package integration tests the built regkeep binary from outside, through its
// command line, against real servers and with least-privilege tokens.
//
// A test of one of regkeep's promises is named after it. Every test has a
// cluster to itself and judges by what a Consul server's catalog and the
// agent's data directory hold. None asserts how long something took.
//
// Run it on both ends of the supported versions. Consul 1.7.3 shows blocked deregistrations,
// and later versions hide a stale status after a move. Nomad 1.7 needs Consul 1.8.
//
// # Writing a test
//
// What tests only regkeep's own commands, settings or output is a unit test in cmd/regkeep.
// A test belongs here if the servers' behaviour matters. The harness is [regkeep/integration/cluster].
//
//	c := cluster.Start(t, cluster.Options{}) // a server and a client agent, default deny
//	policy := cluster.RegistrationPolicy(c.Agent.Node)
//	old, next := c.Mint(policy), c.Mint(policy)
//	c.Agent.RegisterPassing(old, "web-1")
//	c.Agent.StartDaemon("-token-file", c.WriteFile("token", old.Secret))
//
//	c.WriteFile("token", next.Secret)
//	c.Agent.WaitAllOn(next)
//
// Give regkeep only tokens with the policies that it prints. Wait with Eventually, and
// show that something does not happen with Holds; never sleep. Inject faults through a
// Proxy: each daemon reaches Consul through one. Point health checks at a server that the
// test started, or at an address from ClaimHost.
//
// Each cluster costs three seconds, so let cases share one if they leave it as they found it.
// Parallel subtests begin last: give a slow case a test of its own. One that has to wait for about
// a minute goes behind the soak tag, or, if nothing quicker covers its feature, calls startEarly.
//
// Any test fails if regkeep prints a secret that the harness knows, has a data race, or
// sends a catalog deregister without an ID. Killing the test binary ends every child, but
// leaves the rk* folders in the temporary directory.
//
// The TestManual tests take their commands from the manual's pages, by heading. They
// substitute addresses, directories and the user; sudo and systemctl are stand-ins.
//
// testdata/consul-VERSION holds what that Consul wrote to its data directory for one set
// of registrations. Consul 1.16 and later replay both sets, older ones only the first.
package integration
