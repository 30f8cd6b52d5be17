package model

import (
	"bytes"
	"cmp"
	"encoding/pem"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/hashicorp/go-version"

	"regkeep/agent/config"
)

// The defaults of the options.
const (
	DefaultTTL        = time.Hour
	DefaultMaxTTL     = 24 * time.Hour
	DefaultAudience   = "regkeep"
	DefaultBoundClaim = "sub={node}"
	DefaultCommonName = "{node}"
)

// Options is what does not follow from the settings. The comments name the flags of regkeep setup servers,
// as errors do. An empty field has its default.
type Options struct {
	Nodes       []string      // -node and -nodes-from
	TTL, MaxTTL time.Duration // -ttl and -max-ttl

	// These say who may log in, and may hold {node}. One without it may hold a *.
	BoundClaim     string // -bound-claim CLAIM=VALUE, of a JWT
	ServiceAccount string // -service-account NAMESPACE/NAME, in Kubernetes
	CommonName     string // -common-name NAME, of a certificate
	Audience       string // -audience NAME, of a JWT
	LoginCA        string // the text of -login-ca-file: who signs the nodes' certificates

	// These are needed only for an auth method that is lacking.
	JWKSURL        string // -jwks-url
	KubernetesHost string // -kubernetes-host
	IssuerCA       string // the text of -issuer-ca-file, which verifies either

	// These are needed only for an engine that is lacking.
	EngineAddr string // -engine-consul-addr: the URL at which Vault reaches Consul
	EngineCA   string // the text of -engine-ca-file, which verifies that

	// Removing is -remove. The objects then need only their names, so no option above is missed.
	Removing bool
}

// Servers is what the servers have already.
type Servers struct {
	// ConsulVersion is that of the oldest Consul server or agent, such as "1.16.4".
	ConsulVersion string
	// Datacenter is that of the nodes. If it is "", no node identity is used, since each is for one datacenter.
	Datacenter string

	// Vault's secrets engines and auth methods, by their paths without "auth/" and without the last slash.
	Engines, AuthMounts map[string]Existing
	// Consul's auth methods, by name.
	ConsulMethods map[string]Existing
}

// Existing is a mount or an auth method that a server has.
type Existing struct {
	Type, Description string
	ClaimMappings     map[string]string // of a JWT method in Consul; needed only for those that the settings name
}

func (s Servers) consulIsAtLeast(minimum string) bool {
	found, err := version.NewVersion(s.ConsulVersion)
	return err == nil && found.Core().GreaterThanOrEqual(version.Must(version.NewVersion(minimum)))
}

// complete fills in the defaults, and checks what needs no setting to be checked.
func (o *Options) complete() error {
	o.TTL = cmp.Or(o.TTL, min(DefaultTTL, cmp.Or(o.MaxTTL, DefaultTTL)))
	o.MaxTTL = cmp.Or(o.MaxTTL, max(DefaultMaxTTL, o.TTL))
	o.Audience = cmp.Or(o.Audience, DefaultAudience)
	o.BoundClaim = cmp.Or(o.BoundClaim, DefaultBoundClaim)
	o.CommonName = cmp.Or(o.CommonName, DefaultCommonName)
	return cmp.Or(
		checkSeconds("-max-ttl", o.MaxTTL), checkSeconds("-ttl", o.TTL), o.checkTTLOrder(), checkNodes(o.Nodes),
		checkIdentity("-audience", o.Audience), checkIdentity("-bound-claim", o.BoundClaim),
		checkIdentity("-common-name", o.CommonName), checkIdentity("-service-account", o.ServiceAccount),
		checkURL("-jwks-url", o.JWKSURL), checkURL("-kubernetes-host", o.KubernetesHost),
		keepCertificates("-login-ca-file", &o.LoginCA), keepCertificates("-issuer-ca-file", &o.IssuerCA),
		keepCertificates("-engine-ca-file", &o.EngineCA),
	)
}

func checkSeconds(flag string, d time.Duration) error {
	if d < time.Second || d%time.Second != 0 {
		return fmt.Errorf("%s: Vault counts in whole seconds, so %s will not do; give a time such as 1h", flag, d)
	}
	return nil
}

func (o *Options) checkTTLOrder() error {
	if o.TTL > o.MaxTTL {
		return fmt.Errorf("-ttl: %s is longer than the -max-ttl of %s; shorten it, or raise that", o.TTL, o.MaxTTL)
	}
	return nil
}

func checkNodes(nodes []string) error {
	if len(nodes) == 0 {
		return errors.New("no node is named; give -node NAME or -nodes-from FILE")
	}
	spellings := map[string]string{}
	for _, node := range nodes {
		if err := config.CheckNodeName(node); err != nil {
			return err
		}
		if other, seen := spellings[strings.ToLower(node)]; seen && other != node {
			return fmt.Errorf("%s and %s are one node to Consul; keep the spelling that its agent has", other, node)
		}
		spellings[strings.ToLower(node)] = node
	}
	return nil
}

// validIdentity leaves out what a selector cannot quote, and the comma, at which Vault splits a list.
var validIdentity = regexp.MustCompile(`^[\w.:/@=*+|~#%-]*$`)

func checkIdentity(flag, value string) error {
	switch {
	case !validIdentity.MatchString(expand(value, "n")):
		return fmt.Errorf("%s: %.80q has a character that a login cannot be bound to; "+
			"give letters, digits and . _ - : / @ = + | ~ # %% *", flag, value)
	case isPerNode(value) && isPattern(value):
		return fmt.Errorf("%s: with a *, one node could match another's name; leave out the * or the {node}", flag)
	}
	return nil
}

// checkURL does not quote the value, which may hold a password.
func checkURL(flag, value string) error {
	u, err := url.Parse(value)
	switch {
	case value == "":
	case err != nil || u.Host == "" || (u.Scheme != "http" && u.Scheme != "https"):
		return fmt.Errorf("%s: give an http or https URL", flag)
	case u.User != nil:
		return fmt.Errorf("%s: others can read it on the server; leave the user and password out", flag)
	}
	return nil
}

// keepCertificates drops all else from a file's text, so that a key in the same file goes nowhere.
func keepCertificates(flag string, text *string) error {
	if *text == "" {
		return nil
	}
	var kept bytes.Buffer
	for block, rest := pem.Decode([]byte(*text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			kept.Write(pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes}))
		}
	}
	if kept.Len() == 0 {
		return fmt.Errorf("%s: the file has no certificate; give one in PEM", flag)
	}
	*text = kept.String()
	return nil
}
