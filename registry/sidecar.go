package registry

import (
	"cmp"
	"encoding/json"
	"net"
	"strconv"
	"time"
)

// AddImpliedChecks adds the checks that the agent runs for a nested sidecar
// without keeping a file of them. When a recent agent loads such a sidecar, on a
// restart or a reload, it makes the two default checks anew under the sidecar's
// token and deletes their files. Left out of a move, their status in the catalog would stop changing.
func (s Set) AddImpliedChecks(agent *View) {
	for _, sidecar := range s { // it may come upon the checks that it adds, which are not Nested
		if !sidecar.Nested {
			continue
		}
		for _, check := range agent.ChecksOf(sidecar.ID) {
			if s[CheckKey(check.ID)] == nil {
				if e := sidecar.defaultCheck(check); e != nil {
					s[e.Key] = e
				}
			}
		}
	}
}

// defaultCheck rebuilds one of a sidecar's default checks, or returns nil if the
// check is not one.
func (e *Entry) defaultCheck(check *Check) *Entry {
	var stored struct {
		Service struct {
			Address string
			Port    int
			Proxy   struct{ LocalServiceAddress string }
		}
	}
	if json.Unmarshal(e.Definition, &stored) != nil {
		return nil
	}
	service, parentID := stored.Service, e.ID[:max(0, len(e.ID)-len(sidecarSuffix))]
	var definition object
	switch {
	case check.ID == NumberedCheckID(e.ID, 0, 2) && check.Name == "Connect Sidecar Listening":
		host := cmp.Or(service.Address, service.Proxy.LocalServiceAddress)
		definition = object{
			"TCP":      encode(net.JoinHostPort(host, strconv.Itoa(service.Port))),
			"Interval": json.RawMessage(strconv.FormatInt(int64(10*time.Second), 10)),
		}
	case check.ID == NumberedCheckID(e.ID, 1, 2) && check.Name == "Connect Sidecar Aliasing "+parentID:
		definition = object{"AliasService": encode(parentID)}
	default:
		return nil
	}
	return &Entry{
		Key: CheckKey(check.ID), Name: check.Name, ServiceID: e.ID, Token: e.Token, Written: e.Written, Implied: true,
		Definition: encode(object{
			"Check":   encode(object{"CheckID": encode(check.ID), "Name": encode(check.Name), "ServiceID": encode(e.ID)}),
			"ChkType": encode(definition),
		}),
	}
}
