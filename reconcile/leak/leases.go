package leak

import (
	"regexp"
	"slices"
	"strconv"
	"time"

	"regkeep/registry/consul"
	"regkeep/tokens/wait"
)

// recordedWithin is how long after it has described a token Vault may record the lease.
// It gives up on a request after 90 s.
const recordedWithin = 2 * time.Minute

// Mint is what Vault has written in a token's description.
type Mint struct {
	Role string
	At   time.Time // by Vault's clock
}

// The middle of the description is the caller's display name.
var vaultDescription = regexp.MustCompile(`^Vault ([\w.-]+) .* (\d{19})$`)

// ParseMint is false unless the token is described as Vault describes its own.
func ParseMint(t *consul.Token) (Mint, bool) {
	match := vaultDescription.FindStringSubmatch(t.Description)
	if match == nil || t.AuthMethod != "" {
		return Mint{}, false
	}
	nanoseconds, err := strconv.ParseInt(match[2], 10, 64)
	return Mint{match[1], time.Unix(0, nanoseconds)}, err == nil
}

// Leases is the evidence on Vault's tokens.
type Leases struct {
	// Mount is the engine whose tokens are judged.
	Mount string
	// Roles has, for each name in a token's description, what every Consul engine has under it.
	Roles map[string][]Role
}

// Role is what one engine has under a role's name.
type Role struct {
	Mount string
	// Gives is nil if the engine has no such role. It may still have leases of one that was deleted.
	Gives  *Rights
	MaxTTL time.Duration
	Issued []time.Time // of each lease
}

// Rights are the names of what a role gives its tokens.
type Rights struct {
	Policies, Roles, Services, Nodes []string
	Local                            bool
}

func rightsOf(t *consul.Token) (r Rights) {
	r.Local = t.Local
	for _, policy := range t.Policies {
		r.Policies = append(r.Policies, policy.Name)
	}
	for _, role := range t.Roles {
		r.Roles = append(r.Roles, role.Name)
	}
	for _, identity := range t.ServiceIdentities {
		r.Services = append(r.Services, identity.ServiceName)
	}
	for _, identity := range t.NodeIdentities {
		r.Nodes = append(r.Nodes, identity.NodeName)
	}
	return r
}

func (r Rights) equal(other Rights) bool {
	same := func(a, b []string) bool {
		return slices.Equal(slices.Compact(slices.Sorted(slices.Values(a))), slices.Compact(slices.Sorted(slices.Values(b))))
	}
	return r.Local == other.Local && same(r.Policies, other.Policies) && same(r.Roles, other.Roles) &&
		same(r.Services, other.Services) && same(r.Nodes, other.Nodes)
}

// roleSum is all engines' word on one role name.
type roleSum struct {
	gives       *Rights // at the chosen mount
	maxTTL      time.Duration
	oldestLease time.Time // zero if there is none
	// servesOther is set if the chosen mount has leases, and none fits a token here.
	servesOther bool
}

type leaseJudge struct {
	Facts
	roles map[string]roleSum
}

func newLeaseJudge(f Facts) leaseJudge {
	j := leaseJudge{Facts: f, roles: map[string]roleSum{}}
	if f.Leases == nil {
		return j
	}
	minted := map[string][]time.Time{}
	for i := range f.Tokens {
		if mint, ok := ParseMint(&f.Tokens[i]); ok {
			minted[mint.Role] = append(minted[mint.Role], mint.At)
		}
	}
	for name, roles := range f.Leases.Roles {
		var sum roleSum
		for _, role := range roles {
			sum.maxTTL = max(sum.maxTTL, role.MaxTTL)
			for _, issued := range role.Issued {
				sum.oldestLease = wait.Earliest(sum.oldestLease, issued)
			}
			if role.Mount == f.Leases.Mount {
				sum.gives, sum.servesOther = role.Gives, fitsNone(role.Issued, minted[name], f.Now)
			}
		}
		j.roles[name] = sum
	}
	return j
}

// fitsNone reports whether there are leases from before the tokens were listed, and no token was made just before any.
func fitsNone(issued, minted []time.Time, listed time.Time) (none bool) {
	slices.SortFunc(minted, time.Time.Compare)
	for _, at := range issued {
		i, _ := slices.BinarySearchFunc(minted, at.Add(-recordedWithin), time.Time.Compare)
		if i < len(minted) && !minted[i].After(at) {
			return false
		}
		none = none || at.Before(listed)
	}
	return none
}

func (j leaseJudge) judge(t *consul.Token, mint Mint) (Finding, string) {
	if j.Leases == nil {
		return j.NoLeases.verdict()
	}
	role := j.roles[mint.Role]
	switch {
	case t.Legacy:
		return MayBeInUse, "it is a legacy token, which could not be put back"
	case role.gives == nil:
		return Unasked, "-vault-mount has no role of its name, so another engine may have made it"
	case !role.gives.equal(rightsOf(t)):
		return Unasked, "its role at -vault-mount gives other rights than it has, so another engine may have made it"
	case role.servesOther:
		return Unasked, "no lease of its role at -vault-mount fits a token here, so that engine may serve another Consul"
	case role.maxTTL <= 0 || j.Now.Sub(wait.Latest(t.Created, mint.At)) <= role.maxTTL:
		return MayBeInUse, "it is not older than the maximum TTL of its Vault role"
	case !role.oldestLease.IsZero() && !mint.At.Add(recordedWithin).Before(role.oldestLease):
		return MayBeInUse, "Vault has a lease of its role that is old enough to be its own"
	}
	return Leaked, "it is older than the maximum TTL of its Vault role, and than every lease of that role"
}
