package tokens

import (
	"context"
	"fmt"
	"regexp"
	"strings"

	"regkeep/tokens/internal/lease"
)

// ServicePlaceholder stands for a service's name in a Vault path.
const ServicePlaceholder = "{service}"

var validService = regexp.MustCompile(`^[A-Za-z0-9]([A-Za-z0-9_-]*[A-Za-z0-9])?$`)

// ServicePath returns the Vault path of one service's tokens. The name is text from
// Consul, so one that could change the path's meaning is refused.
func ServicePath(creds, service string) (string, error) {
	if !validService.MatchString(service) || len(service) > 128 {
		return "", fmt.Errorf("the service name %.80q cannot be part of a Vault path; give it up to 128 letters, digits, - and _, or adopt it with another token", service)
	}
	return strings.ReplaceAll(strings.Trim(creds, "/"), ServicePlaceholder, service), nil
}

// serviceSource mints the tokens of one service in a Pool.
type serviceSource struct {
	vaultSource
	invalid error // why the service has no path
}

// watch is the Pool's job.
func (serviceSource) watch(context.Context, func()) {}

func (s serviceSource) obtain(ctx context.Context) (lease.Lease, error) {
	if s.invalid != nil {
		return lease.Lease{}, s.invalid
	}
	minted, err := s.vaultSource.obtain(ctx)
	minted.Term = minted.Term.Widened()
	return minted, err
}
