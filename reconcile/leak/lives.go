package leak

import (
	"slices"
	"strings"
	"time"

	"regkeep/registry/consul"
	"regkeep/tokens/wait"
)

// Lives has the tokens of each service, by its name in lower case.
type Lives map[string][]*consul.Token

// LivesOf sorts out the tokens that Nomad's logins made for services.
func LivesOf(tokens []consul.Token) Lives {
	lives := Lives{}
	for i := range tokens {
		t := tokens[i]
		if description, restored := strings.CutSuffix(t.Description, RestoredMark); restored {
			t.Description, t.AuthMethod = description, string(Restored)
		}
		if login, ok := ParseLogin(&t); ok && !login.OfTask {
			lives[strings.ToLower(login.Name)] = append(lives[strings.ToLower(login.Name)], &tokens[i])
		}
	}
	for _, list := range lives {
		slices.SortFunc(list, func(a, b *consul.Token) int { return b.Created.Compare(a.Created) })
	}
	return lives
}

// End says how the token of an allocation's service ends. It is gone if no token of that service is
// young enough to be the allocation's. Otherwise it expires by the given time, which is zero if it may never.
func (l Lives) End(service string, allocationCreated time.Time) (gone bool, expires time.Time) {
	const clocksDiffer = 2 * time.Minute
	for _, t := range l[strings.ToLower(service)] {
		if t.Created.Add(clocksDiffer).Before(allocationCreated) {
			break
		}
		if t.Expires.IsZero() {
			return false, time.Time{}
		}
		expires = wait.Latest(expires, t.Expires)
	}
	return expires.IsZero(), expires
}
