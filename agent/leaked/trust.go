package leaked

import (
	"cmp"
	"context"
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"

	"regkeep/reconcile/leak"
	"regkeep/registry/consul"
)

const (
	fetchWithin = 5 * time.Second
	maxKeySet   = 1 << 20
)

// keys has the thumbprint of each public key.
type keys map[string]bool

func (k keys) add(key jose.JSONWebKey) error {
	thumbprint, err := key.Thumbprint(crypto.SHA256)
	k[string(thumbprint)] = true
	return err
}

func (k keys) addSet(text []byte) error {
	var set jose.JSONWebKeySet
	if json.Unmarshal(text, &set) != nil || len(set.Keys) == 0 {
		return errors.New("the answer is not a key set")
	}
	for _, key := range set.Keys {
		if err := k.add(key); err != nil {
			return err
		}
	}
	return nil
}

func (k keys) addPEM(text string) error {
	block, _ := pem.Decode([]byte(text))
	if block == nil {
		return errors.New("one of its keys is not PEM")
	}
	key, err := x509.ParsePKIXPublicKey(block.Bytes)
	if err != nil {
		return err
	}
	return k.add(jose.JSONWebKey{Key: key})
}

// readMethods finds out which auth methods trust this Nomad and no other.
func (r Reader) readMethods(ctx context.Context, logins *leak.Logins, names []string) map[string]leak.Method {
	methods := map[string]leak.Method{}
	for _, name := range names {
		method, err := r.Consul.AuthMethod(ctx, r.Token, name)
		if err != nil {
			methods[name] = leak.Method{Gap: unread(err)}
			continue
		}
		known := leak.Method{Vouched: slices.Contains(r.leaks.AuthMethods, name), Leeway: method.Leeway()}
		switch ours, others, err := r.compareKeys(ctx, logins, method); {
		case err == nil && ours == 0: // no word of the operator's makes this one ours
			known.Gap.Finding = leak.Unasked
			known.Gap.Reason = fmt.Sprintf("the auth method %q trusts another Nomad; give that one's address to judge it", name)
		case known.Vouched || err == nil && others == 0:
			known.Ours = true
		case err == nil:
			known.Gap.Finding = leak.Unasked
			known.Gap.Reason = fmt.Sprintf("the auth method %q also trusts keys that this Nomad lacks; "+
				"if no other Nomad has those, %s", name, r.howToVouch(name))
		default:
			known.Gap = unread(fmt.Errorf("it is not known whom the auth method %q trusts: %w; "+
				"if only this Nomad logs in there, %s", name, err, r.howToVouch(name)))
		}
		methods[name] = known
	}
	return methods
}

// howToVouch also shows the names that were given, since one may be a mistyped form of this one.
func (r Reader) howToVouch(name string) string {
	step := fmt.Sprintf("give -auth-method %q", name)
	if len(r.leaks.AuthMethods) > 0 {
		step += fmt.Sprintf("; it was given only for %q", r.leaks.AuthMethods)
	}
	return step
}

// compareKeys counts the keys that a method trusts: this Nomad's, and the others.
func (r Reader) compareKeys(ctx context.Context, logins *leak.Logins, method consul.AuthMethod) (ours, others int, err error) {
	trusted, err := trustedKeys(ctx, method, logins.Members)
	if err != nil {
		return 0, 0, err
	}
	nomads := keys{}
	for _, region := range logins.Census.Regions {
		set, err := r.Nomad.KeySet(ctx, region)
		if err == nil {
			err = nomads.addSet(set)
		}
		if err != nil {
			return 0, 0, fmt.Errorf("read Nomad's keys: %w", err)
		}
	}
	for key := range trusted {
		if nomads[key] {
			ours++
		}
	}
	return ours, len(trusted) - ours, nil
}

func trustedKeys(ctx context.Context, method consul.AuthMethod, members map[string]consul.Member) (keys, error) {
	trusted, settings := keys{}, method.Config
	for _, text := range settings.JWTValidationPubKeys {
		if err := trusted.addPEM(text); err != nil {
			return nil, err
		}
	}
	f := fetcher{members: members, roots: cmp.Or(settings.JWKSCACert, settings.OIDCDiscoveryCACert)}
	addSet := func(address string) error { return f.fetch(ctx, address, trusted.addSet) }
	switch {
	case settings.JWKSURL != "":
		return trusted, addSet(settings.JWKSURL)
	case settings.OIDCDiscoveryURL != "":
		address := strings.TrimSuffix(settings.OIDCDiscoveryURL, "/") + "/.well-known/openid-configuration"
		return trusted, f.fetch(ctx, address, func(text []byte) error {
			var discovery struct {
				Keys string `json:"jwks_uri"`
			}
			_ = json.Unmarshal(text, &discovery) // the fetch refuses an empty address
			return addSet(discovery.Keys)
		})
	case len(trusted) == 0:
		return nil, fmt.Errorf("it is of the type %q, which has no keys", method.Type)
	}
	return trusted, nil
}

// fetcher reads a public document as the Consul servers do. It sends no credential.
type fetcher struct {
	members map[string]consul.Member
	roots   string // PEM; empty for the system's
}

// fetch calls take with each answer. For Consul, localhost is each of its servers. On this
// machine it may be another Nomad, so it is never asked here.
func (f fetcher) fetch(ctx context.Context, address string, take func([]byte) error) error {
	target, err := url.Parse(address)
	if err != nil || target.Scheme != "http" && target.Scheme != "https" {
		return errors.New("the address of its keys is not an http or https URL")
	}
	hosts := []string{target.Hostname()}
	if slices.Contains([]string{"localhost", "127.0.0.1", "::1", "0.0.0.0"}, strings.ToLower(target.Hostname())) {
		hosts = nil
		for member := range maps.Values(f.members) {
			if member.Server && !member.Left {
				hosts = append(hosts, member.Address)
			}
		}
	}
	if len(hosts) == 0 {
		return errors.New("its keys are at localhost, and no Consul server is among the agent's members")
	}
	for _, host := range hosts {
		text, err := f.fetchFrom(ctx, target, host)
		if err == nil {
			err = take(text)
		}
		if err != nil {
			return fmt.Errorf("fetch %s from %s: %w", target.Redacted(), host, err)
		}
	}
	return nil
}

func (f fetcher) fetchFrom(ctx context.Context, target *url.URL, host string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, fetchWithin)
	defer cancel()
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{MinVersion: tls.VersionTLS12}}
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(address) // the transport has joined them
		return new(net.Dialer).DialContext(ctx, network, net.JoinHostPort(host, port))
	}
	if f.roots != "" {
		transport.TLSClientConfig.RootCAs = x509.NewCertPool()
		transport.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(f.roots))
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return nil, err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the answer is %d", response.StatusCode)
	}
	return io.ReadAll(io.LimitReader(response.Body, maxKeySet))
}
