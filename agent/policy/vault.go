package policy

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

var plainVaultPath = regexp.MustCompile(`^[\w.@-]+(/[\w.@-]+)+$`)

// CheckVaultPath keeps out the wildcards and templates of Vault's policies.
func CheckVaultPath(path string) error {
	parts := strings.Split(path, "/")
	hasDots := slices.Contains(parts, "..") || slices.Contains(parts, ".")
	if parts[0] == "v1" || hasDots || !plainVaultPath.MatchString(path) {
		return errors.New("give a path in Vault without wildcards, such as consul/creds/web")
	}
	return nil
}

var credsPath = regexp.MustCompile(`^(.+)/creds/(\w(?:[\w.-]*\w)?)$`)

// SplitCreds returns the engine and the role that a path for tokens belongs to.
func SplitCreds(creds string) (mount, role string, ok bool) {
	match := credsPath.FindStringSubmatch(creds)
	if match == nil || CheckVaultPath(creds) != nil {
		return "", "", false
	}
	return match[1], match[2], true
}

// VaultRules lets a login get tokens from paths that CheckVaultPath admits, and renew and revoke their
// leases. The default policy allows renewals too, unless another policy has narrowed it.
// Each rule begins with a new line.
func VaultRules(paths ...string) string {
	// Either parameter would override the lease in the path.
	const onLeases = `{
  capabilities      = ["update"]
  denied_parameters = { lease_id = [], url_lease_id = [] }
}`
	var rules []string
	for _, creds := range paths {
		rules = append(rules, fmt.Sprintf(`
path "%[1]s" {
  capabilities = ["read"]
}
path "sys/leases/renew/%[1]s/*" %[2]s
path "sys/leases/revoke/%[1]s/*" %[2]s`, creds, onLeases))
	}
	return strings.Join(rules, "\n")
}
