package report

import (
	"errors"
	"fmt"

	"regkeep/registry/consul"
)

// Needs adds the missing rule to a refusal.
func Needs(err error, role, rule string) error {
	if errors.Is(err, consul.ErrDenied) {
		return fmt.Errorf("%w; the %s token needs %s", err, role, rule)
	}
	return err
}

// Rule spells one rule of an ACL policy.
func Rule(resource, name, policy string) string {
	return consul.Right{Resource: resource, Segment: name, Access: policy}.Rule()
}

// WriteRule is the rule needed to register a service, or a node-level check.
func WriteRule(serviceName, node string) string { return consul.RightToWrite(serviceName, node).Rule() }
