package connect

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"time"

	"regkeep/agent/config"
	"regkeep/tokens/textfile"
)

// caPathEvery spares a directory of hundreds of certificates from being examined for every request.
const caPathEvery = 2 * time.Second

// certificates is the last good content of a server's TLS files.
type certificates struct {
	files config.TLS
	roots textfile.Reloader[*x509.CertPool]
	pair  textfile.Reloader[*tls.Certificate]

	nextRootCheck time.Time
}

// refresh reloads what has changed on disk. What does not load, such as a new
// certificate whose key is still the old one, is tried again at the next call.
func (c *certificates) refresh() (changed bool, err error) {
	newRoots, rootsErr := c.refreshRoots(time.Now())
	newPair, pairErr := c.pair.Refresh([]string{c.files.CertFile, c.files.KeyFile}, c.files.LoadPair)
	return newRoots || newPair, cmp.Or(pairErr, rootsErr)
}

func (c *certificates) refreshRoots(now time.Time) (changed bool, err error) {
	if c.files.CAFile == "" && now.Before(c.nextRootCheck) {
		return false, nil
	}
	c.nextRootCheck = now.Add(caPathEvery)
	return c.roots.Refresh(c.files.RootFiles(), c.files.LoadRoots)
}

func (c *certificates) tlsConfig() *tls.Config {
	result := &tls.Config{
		MinVersion: tls.VersionTLS12, RootCAs: c.roots.Value(), ServerName: c.files.ServerName,
		InsecureSkipVerify: c.files.SkipVerify, //nolint:gosec // The operator asked for it.
	}
	if pair := c.pair.Value(); pair != nil {
		// Presented whichever CAs the server lists, so that its error names the cause.
		result.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	}
	return result
}
