package registry

import "encoding/json"

// serviceFields turns a stored service into the form that registration takes.
func (e *Entry) serviceFields() object {
	fields := parseObject(parseObject(e.Definition)["Service"])
	fields.drop("Service", "CreateIndex", "ModifyIndex", "PeerName")
	fields["Name"] = encode(e.Name)
	dropDerivedPort(fields)
	return fields
}

// dropDerivedPort removes the Port that some reads fill in for a service with
// Ports. A write may not have both, except for a proxy, whose Port is its own.
func dropDerivedPort(service object) {
	if !blank(service["Ports"]) && !sameJSON(service["Kind"], encode("connect-proxy")) {
		service.drop("Port")
	}
}

// checkFields is a stored check's definition without a status. The stored form
// leaves the ID and name blank where the agent made them up.
func (e *Entry) checkFields() object {
	fields := parseObject(parseObject(e.Definition)["ChkType"])
	fields.drop("Status")
	fields["CheckID"], fields["Name"] = encode(e.ID), encode(e.Name)
	return fields
}

// SameDefinition reports whether replaying either entry registers the same
// thing, whatever their tokens and statuses.
func (e *Entry) SameDefinition(other *Entry) bool {
	switch {
	case e.Key != other.Key:
		return false
	case e.Kind == KindService:
		return sameObject(e.serviceFields(), other.serviceFields())
	}
	return e.ServiceID == other.ServiceID && sameObject(withoutProbeHeaders(e.checkFields()), withoutProbeHeaders(other.checkFields()))
}

// withoutProbeHeaders removes the defaults that the agent's prober puts in a
// check's own headers. They reach the file if the agent writes that again.
func withoutProbeHeaders(fields object) object {
	header := parseObject(fields["Header"])
	for name, value := range map[string]string{"User-Agent": "Consul Health Check", "Accept": "text/plain, text/*, */*"} {
		if sameJSON(header[name], encode([]string{value})) {
			delete(header, name)
		}
	}
	fields["Header"] = encode(header)
	return fields
}

// WithTags returns a copy of a service with other tags.
func (e *Entry) WithTags(tags []string) *Entry {
	file := parseObject(e.Definition)
	service := parseObject(file["Service"])
	service["Tags"] = encode(tags)
	file["Service"] = encode(service)
	tagged := *e
	tagged.Definition = encode(file)
	return &tagged
}

// ServiceBody is the request that registers a service's unit, to be sent under
// the head's token. status gives the status of a check that the agent does not
// hold; one that it holds keeps its own.
func (u *Unit) ServiceBody(status func(*Entry) string) json.RawMessage {
	return encode(u.serviceObject(status))
}

func (u *Unit) serviceObject(status func(*Entry) string) object {
	service := u.Head.serviceFields()
	var checks []object
	for _, check := range u.Checks {
		if !check.Maintenance {
			fields := check.checkFields()
			fields["Status"] = encode(status(check))
			checks = append(checks, fields)
		}
	}
	if len(checks) > 0 {
		service["Checks"] = encode(checks)
	}
	if u.Sidecar != nil {
		sidecar := u.Sidecar.serviceObject(status)
		sidecar.drop("ID") // the agent derives it, and refuses one that is given
		if token := u.Sidecar.Head.Token; token != u.Head.Token {
			sidecar["Token"] = encode(token.Reveal())
		}
		connect := parseObject(service["Connect"])
		connect["SidecarService"] = encode(sidecar)
		service["Connect"] = encode(connect)
	}
	return service
}

// CheckBody is the request that registers a check on its own. Without its
// present status the check would turn critical for a moment.
func (e *Entry) CheckBody(status string) json.RawMessage {
	fields := e.checkFields()
	fields.drop("CheckID", "ProxyHTTP", "ProxyGRPC") // unknown to this endpoint
	fields["ID"], fields["ServiceID"], fields["Status"] = encode(e.ID), encode(e.ServiceID), encode(status)
	return encode(fields)
}

// TombstoneName is the name under which IDs are registered for a moment, to
// make an agent before Consul 1.15 forget their blocked deregistration.
const TombstoneName = "regkeep-tombstone"

// Tombstone builds that registration. It always has a check of its own, since a
// service without checks counts as passing.
func Tombstone(serviceID string, checkIDs []string) *Unit {
	u := &Unit{Head: &Entry{
		Key:  ServiceKey(serviceID),
		Name: TombstoneName,
		Definition: encode(object{"Service": encode(object{
			"ID":      encode(serviceID),
			"Weights": json.RawMessage(`{"Passing":1,"Warning":1}`),
		})}),
	}}
	for _, id := range append([]string{TombstoneName + ":" + serviceID}, checkIDs...) {
		u.Checks = append(u.Checks, &Entry{
			Key:        CheckKey(id),
			Name:       TombstoneName,
			ServiceID:  serviceID,
			Definition: json.RawMessage(`{"ChkType":{"TTL":3600000000000}}`),
		})
	}
	return u
}
