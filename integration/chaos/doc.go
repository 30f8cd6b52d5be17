// Package chaos is a soak test: it runs regkeep on a cluster that keeps failing,
// and checks every promise. Its tests have the build tag soak.
//
// A run is a series of rounds. In each, owners change their services and Nomad
// starts and stops jobs, under 10 s leases, while a few faults overlap. Then the
// faults end and the owners pause. Once a server and a valid token can be had, the
// agent and the catalog must come to match each owner's last request, and every
// request that regkeep sent is checked against the owners' requests up to then. After
// the last round the leases are made long, so that leaks and needless writes show.
//
// A seed fixes the faults and each owner's choices, but not how they interleave.
// The checker knows only what the owners did: it shares no code with regkeep.
package chaos
