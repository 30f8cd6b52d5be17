package registry

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"
	"time"
)

// DeclaredCheck is one check in a declaration's request.
type DeclaredCheck struct {
	ID    string
	Probe Probe
	Body  json.RawMessage // its part of the request
}

// Checks lists the checks that the request spells out, a sidecar's included.
func (d Declaration) Checks() (checks []DeclaredCheck) {
	if d.Kind == KindCheck {
		return []DeclaredCheck{declaredCheck(d.ID, parseObject(d.Body))}
	}
	filterChecks(parseObject(d.Body), d.ID, nil, func(check DeclaredCheck) bool {
		checks = append(checks, check)
		return true
	})
	return checks
}

// RemoteAliases lists the checks that have an AliasNode.
func (d Declaration) RemoteAliases() []DeclaredCheck {
	if !bytes.Contains(d.Body, []byte(`"AliasNode"`)) { // spares most declarations the parsing
		return nil
	}
	return slices.DeleteFunc(d.Checks(), func(check DeclaredCheck) bool { return check.Probe.AliasNode == "" })
}

// Request is Body with changes to its checks. A service leaves out those in without, which the
// agent then leaves as they are; a sidecar keeps one, or it would get the default ones.
// The checks in statuses, by ID, start in that status instead of the declared one.
func (d Declaration) Request(without []string, statuses map[string]string) json.RawMessage {
	if len(without)+len(statuses) == 0 {
		return d.Body
	}
	fields := parseObject(d.Body)
	if d.Kind == KindCheck {
		setStatus(fields, statuses[d.ID])
	} else {
		filterChecks(fields, d.ID, statuses, func(check DeclaredCheck) bool { return !slices.Contains(without, check.ID) })
	}
	return encode(fields)
}

func setStatus(check object, status string) {
	if status != "" {
		check.drop("Status")
		check["Status"] = encode(status)
	}
}

// filterChecks keeps some checks of a service and of its sidecar. Each is given its
// ID, since the agent numbers those without one by their place in the list.
func filterChecks(service object, serviceID string, statuses map[string]string,
	keep func(DeclaredCheck) bool,
) (left int) {
	var all, kept []object
	_ = json.Unmarshal(service["Checks"], &all) // a service need not have any
	for i, fields := range all {
		if check := declaredCheck(NumberedCheckID(serviceID, i, len(all)), fields); keep(check) {
			fields["CheckID"] = encode(check.ID)
			setStatus(fields, statuses[check.ID])
			kept = append(kept, fields)
		}
	}
	service["Checks"] = encode(kept)
	if connect := parseObject(service["Connect"]); connect["SidecarService"] != nil {
		sidecar := parseObject(connect["SidecarService"])
		if filterChecks(sidecar, SidecarID(serviceID), statuses, keep) > 0 {
			connect["SidecarService"] = encode(sidecar)
			service["Connect"] = encode(connect)
		}
	}
	return len(kept)
}

func declaredCheck(defaultID string, fields object) DeclaredCheck {
	var c struct {
		CheckID, AliasNode, HTTP, H2PING, Interval, DeregisterCriticalServiceAfter string
		SuccessBeforePassing, FailuresBeforeCritical                               int
	}
	body := encode(fields)
	_ = json.Unmarshal(body, &c) // the loader has checked the types and the durations
	interval, _ := time.ParseDuration(c.Interval)
	reapAfter, _ := time.ParseDuration(c.DeregisterCriticalServiceAfter)
	return DeclaredCheck{ID: cmp.Or(c.CheckID, defaultID), Body: body, Probe: Probe{
		Interval: interval, ReapAfter: reapAfter, AliasNode: c.AliasNode, Blocks: c.HTTP != "" || c.H2PING != "",
		SuccessBeforePassing: c.SuccessBeforePassing, FailuresBeforeCritical: c.FailuresBeforeCritical,
	}}
}
