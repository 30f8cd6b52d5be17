// Package systemd tests the Debian package under a real systemd. `make test-systemd` runs it.
//
// The test binary runs in a network namespace that has only loopback. Each test has a Consul
// server and a Vault there, and a container that shares the namespace. In the container,
// systemd runs the Consul agent with auto_encrypt, Nomad, and regkeep from the package.
// The servers are outside, so they outlast the container's reboots.
//
// # Writing a scenario
//
//	takeTurn(t)
//	n := startNode(t, nodeOptions{}) // it has no static token, and serves its services
//	n.powerOff()
//	n.vault.Seal()
//	n.boot()
//	n.waitServed(allServices...)
//
// container_test.go boots and enters a container, and node_test.go sets a node up by hand.
// guide_test.go follows docs/setup.md. Set a node up once, and put a few steps after it: the set-up
// is most of a scenario's cost. The rules of [regkeep/integration] hold here too.
package systemd
