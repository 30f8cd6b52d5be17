package tokens

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"regkeep/tokens/problem"
	"regkeep/tokens/secret"
)

// authMethod is a LoginClient whose tokens last a minute. Its clock is an hour ahead.
type authMethod struct {
	*servers
	failure  error
	attempts int
}

func (a *authMethod) Login(_ context.Context, _ string, _ secret.Token, _ string) (login secret.Login, err error) {
	a.with(func() {
		a.attempts, err = a.attempts+1, a.failure
		if err == nil {
			login.Accessor, login.Token = fmt.Sprint(a.attempts), secret.New(fmt.Sprintf("SECRET-login-%d.", a.attempts))
			login.Created, login.Expires = time.Now().Add(time.Hour), time.Now().Add(time.Hour+time.Minute)
			a.leases[login.Accessor] = newGrant(login.Token.Reveal(), time.Minute, time.Minute)
		}
	})
	return login, err
}

func (a *authMethod) Logout(_ context.Context, token secret.Token) error {
	a.kill(token)
	a.with(func() { a.revocations++ })
	return nil
}

func (r *rig) useConsulLogin() *authMethod {
	method := &authMethod{servers: r.servers}
	write(r.t, r.path("jwt"), "SECRET-jwt")
	source := NewConsulAuth(method, nil).Login("registration", "machines", r.path("jwt")).(*consulSource)
	source.watchFile = func(ctx context.Context, _ string, changed func()) { relay(ctx, r.loginFileChanged, changed) }
	r.opts.Source = source
	return method
}

func TestAConsulLoginIsReplacedAndLoggedOutInTime(t *testing.T) {
	rigged(t, func(r *rig) {
		method := r.useConsulLogin()
		r.start()
		r.live(10*time.Minute, time.Second)
		r.wantCount("logins", &method.attempts, 14, 17)
		r.wantCount("logouts", &r.revocations, r.count(&method.attempts)-2, 16)
		if n := r.logged("problem"); n > 0 {
			r.t.Errorf("%d problems", n)
		}
	})
}

func TestOnlyARefusedConsulLoginIsHeldBack(t *testing.T) {
	for failure, attempts := range map[error][2]int{secret.ErrNoBinding: {4, 11}, errors.New("No cluster leader"): {20, 60}} {
		rigged(t, func(r *rig) {
			method := r.useConsulLogin()
			method.failure = failure
			r.start()
			r.pass(10 * time.Minute)
			r.wantProblems(problem.ConsulLogin)
			r.wantCount("logins", &method.attempts, attempts[0], attempts[1])

			r.with(func() { method.failure = nil })
			write(r.t, r.path("jwt"), "SECRET-another")
			r.loginFileChanged.Notify()
			r.pass(time.Millisecond)
			r.wantProblems()
			r.wantAlive(r.State().Current, true, "right after the file changed")
		})
	}
}
