package registry

import (
	"encoding/json"
	"strings"
)

// Declaration is a service or check from a definition file.
type Declaration struct {
	Key
	File string `json:"file"` // base name
	// Body is the request that registers it. Equal definitions give equal
	// bytes. It may hold check headers, and so must not be printed.
	Body json.RawMessage `json:"body"`
	// Parts are the other entries that the request creates: checks, a nested
	// sidecar and the sidecar's checks.
	Parts []Key `json:"parts,omitempty"`
}

// Keys lists its own key and those of its parts.
func (d Declaration) Keys() []Key { return append([]Key{d.Key}, d.Parts...) }

// Proxy describes the proxy that the request registers, as its service or as that
// service's sidecar. It is the zero Proxy if there is none.
func (d Declaration) Proxy() Proxy {
	type proxied struct {
		Proxy struct{ Upstreams []upstream }
	}
	var service struct {
		proxied
		Kind    string
		Connect struct{ SidecarService *proxied }
	}
	_ = json.Unmarshal(d.Body, &service) // the loader has checked the types
	if sidecar := service.Connect.SidecarService; sidecar != nil {
		return newProxy("connect-proxy", sidecar.Proxy.Upstreams)
	}
	return newProxy(service.Kind, service.Proxy.Upstreams)
}

func (d Declaration) names() (names struct{ Name, ServiceID string }) {
	_ = json.Unmarshal(d.Body, &names) // the loader has checked the types
	return names
}

// Name is the name of the declared service or check.
func (d Declaration) Name() string { return d.names().Name }

// IsNodeCheck reports whether it is a check that belongs to no service.
func (d Declaration) IsNodeCheck() bool { return d.Kind == KindCheck && d.names().ServiceID == "" }

// Declarations is one reading of the services directory.
type Declarations struct {
	Items []Declaration // in key order, from the files that have no fault
	// Broken has the text of each file that has a fault, by base name. The
	// text is empty if the file could not be read.
	Broken map[string]string
	// Unreadable is set if the directory itself could not be listed.
	Unreadable bool
	// Empty is set if the directory has no definition file, as when a mount is lost.
	Empty bool
	// Problems name the file, the line, the cause and the next step.
	Problems []string
}

// MayStillDeclare reports whether a declaration that is missing from Items could be hidden
// by a fault: the directory shows no file, its own file is broken, or it may have moved
// to a broken file. That is one that has its ID, or whose text is not there to search.
func (d *Declarations) MayStillDeclare(old Declaration) bool {
	if _, broken := d.Broken[old.File]; broken || d.Unreadable || d.Empty {
		return true
	}
	for _, text := range d.Broken {
		if text == "" || strings.Contains(text, old.ID) {
			return true
		}
	}
	return false
}
