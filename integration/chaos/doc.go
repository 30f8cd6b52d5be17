// Package chaos is a soak test: it runs regkeep on a cluster that keeps failing,
// and checks every promise. Its tests have the build tag soak.
//
// A run is a series of rounds, of which the first two upgrade a node. In each, owners change their services and Nomad
// starts and stops jobs, under 10 s leases, while a few faults overlap. Then the
// faults end and the owners pause. Once a server and a valid token can be had, the
// agent and the catalog must come to match each owner's last request, and every
// request that regkeep sent is checked against the owners' requests up to then. After
// the last round the leases are made long, so that leaks and needless writes show.
//
// The cluster has three servers, two clients with a regkeep each, Vault and Nomad. Between
// them the nodes use named tokens, the agent's slot, a Consul login, two Vault logins, a token
// for each service, both gateways, extended workload tokens and the fleet's summary, with every
// kind of check but Docker. allFaults lists the faults. One of them needs root.
//
// Each client has a twin: an agent without regkeep, on tokens that last, which gets the same requests
// and whose agent suffers the same faults. No service may stay out on a client while it is served there.
//
// All the while, the checker also watches bystanders, and that status is not 0 while the
// catalog has been wrong for longer than promised. It excuses an owner that raced a move just
// as regkeep was killed, and an entry out of scope after a snapshot is restored.
//
// To keep the logs of a failed run:
//
//	go test -v -timeout 20m -tags soak -artifacts ./integration/chaos -run 'TestChaos$' -seeds 7 -duration 3m
//
// A seed fixes the faults and each owner's choices, but not how they interleave.
// The checker knows only what the owners did: it shares no code with regkeep.
package chaos
