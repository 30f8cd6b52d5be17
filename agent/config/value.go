package config

import (
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/go-secure-stdlib/parseutil"

	"regkeep/registry/consul"
	"regkeep/tokens"
)

// value parses text into one field of Settings. Its errors do not quote the text.
type value interface {
	set(text string) error
	// String is empty for the zero value.
	String() string
}

type text struct{ field *string }

func (v text) set(s string) error { *v.field = strings.TrimSpace(s); return nil }
func (v text) String() string     { return *v.field }

// path is text that names a file or a directory, which checkPaths looks at.
type path struct {
	text
	use pathUse
}

type pathUse int

const (
	readByOne  pathUse = iota // by one token, or by the registration and the cleanup token
	readByMany                // as a credential, from which each token gets a lease of its own
	written
	directory
)

func file(field *string) path { return path{text{field}, readByOne} }

type toggle struct{ field *bool }

func (v toggle) set(s string) error {
	on, err := strconv.ParseBool(strings.TrimSpace(s))
	if err != nil {
		return errors.New("give true or false")
	}
	*v.field = on
	return nil
}

func (v toggle) String() string {
	if *v.field {
		return "true"
	}
	return ""
}

type count struct{ field *int }

func (v count) set(s string) error {
	n, err := strconv.Atoi(strings.TrimSpace(s))
	if err != nil || n < 0 {
		return errors.New("give a whole number that is not negative")
	}
	*v.field = n
	return nil
}

func (v count) String() string { return strconv.Itoa(*v.field) }

type duration struct{ field *time.Duration }

// ParseDuration reads a duration as Vault does: a bare number is seconds, and 7d is seven days.
func ParseDuration(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	d, err := parseutil.ParseDurationSecond(text)
	if err != nil || d < 0 || text == "" {
		return 0, errors.New("give a duration that is not negative, such as 30s, 5m, 24h or 7d")
	}
	return d, nil
}

func (v duration) set(s string) (err error) {
	*v.field, err = ParseDuration(s)
	return err
}

func (v duration) String() string {
	if *v.field == 0 {
		return ""
	}
	return v.field.String()
}

// givenDuration keeps zero for "not given".
type givenDuration struct{ duration }

func (v givenDuration) set(s string) error {
	err := v.duration.set(s)
	*v.field = max(*v.field, time.Nanosecond)
	return err
}

// list gains an element with each set.
type list struct{ field *[]string }

func (v list) set(s string) error {
	s = strings.TrimSpace(s)
	// An unset shell variable must not silently replace the file's list.
	if s == "" {
		return errors.New("give a pattern that is not empty, such as '_nomad-*'")
	}
	*v.field = append(*v.field, s)
	return nil
}

func (v list) String() string { return strings.Join(*v.field, ",") }

func (list) example() string { return "_nomad-*" }

// slots is a list of the Consul agent's token slots.
type slots struct{ list }

func (v slots) set(s string) error {
	s = strings.ToLower(strings.TrimSpace(s))
	if !slices.Contains(consul.Slots(), s) {
		return errors.New("give one of " + strings.Join(consul.Slots(), ", "))
	}
	if !slices.Contains(*v.field, s) {
		*v.field = append(*v.field, s)
	}
	return nil
}

func (slots) example() string { return consul.SlotAgent }

// serviceNames is a list of services, each taken literally.
type serviceNames struct{ list }

func (v serviceNames) set(s string) error {
	if strings.TrimSpace(s) == "" || strings.ContainsAny(s, "*,") {
		return errors.New(`give each service's own name, as in ["web", "db"]; patterns belong in adopt_services`)
	}
	return v.list.set(s)
}

func (serviceNames) example() string { return "web" }

// policyNames is a list of Consul's policies.
type policyNames struct{ list }

var validPolicyName = regexp.MustCompile(`^([\w-]+/)?[\w-]+$`)

func (v policyNames) set(s string) error {
	if name := strings.TrimSpace(s); !validPolicyName.MatchString(name) || len(name[strings.Index(name, "/")+1:]) > 128 {
		return errors.New("give each policy's name, as consul acl policy list shows it")
	}
	return v.list.set(s)
}

func (policyNames) example() string { return "kv-payments" }

// keyPrefix is a prefix in the KV store, without a slash at either end.
type keyPrefix struct{ text }

func (v keyPrefix) set(s string) error {
	s = strings.TrimSpace(s)
	*v.field = strings.Trim(s, "/")
	if s == "" {
		return nil
	}
	return CheckKeyPrefix(*v.field)
}

var validKeyPrefix = regexp.MustCompile(`^\w[\w.-]*(/\w[\w.-]*)*$`)

// CheckKeyPrefix checks the form of fleet_prefix.
func CheckKeyPrefix(prefix string) error {
	if len(prefix) > 200 || !validKeyPrefix.MatchString(prefix) {
		return errors.New("give a path of letters, digits and . _ -, such as regkeep/fleet")
	}
	return nil
}

// sessionTTL is within the bounds that Consul has by default.
type sessionTTL struct{ duration }

func (v sessionTTL) set(s string) error {
	if err := v.duration.set(s); err != nil || *v.field < 10*time.Second || *v.field > 24*time.Hour {
		return errors.New("give a duration from 10s to 24h")
	}
	return nil
}

// vaultAuth is a way to log in to Vault.
type vaultAuth struct{ text }

func (v vaultAuth) set(s string) error {
	*v.field = strings.ToLower(strings.TrimSpace(s))
	if _, known := vaultLogins()[*v.field]; !known && *v.field != "" {
		return errors.New("give token, approle, jwt, kubernetes, cert or proxy; for a cloud's login, run Vault Proxy and give proxy")
	}
	return nil
}

// template is a sink's text. It keeps its white space.
type template struct{ field *string }

func (v template) set(s string) error {
	if s != "" && !strings.Contains(s, tokens.Placeholder) {
		return errors.New("it has no " + tokens.Placeholder + "; write that where the token goes")
	}
	*v.field = s
	return nil
}

func (v template) String() string { return *v.field }
