// Package integration tests the built regkeep binary from outside, through its
// command line, against real servers and with least-privilege tokens.
//
// A test of one of regkeep's promises is named after it. Every test has a
// cluster to itself and judges by what a Consul server's catalog and the
// agent's data directory hold. None asserts how long something took.
package integration
