package config

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"regkeep/tokens/textfile"
)

const (
	maxPEMSize = 4 << 20
	maxCAFiles = 5000
	// caPathEvery spares a directory of hundreds of certificates from being
	// examined for every request.
	caPathEvery = 2 * time.Second
)

func (t TLS) rootFiles() []string {
	if t.CAFile != "" {
		return []string{t.CAFile}
	}
	if t.CAPath == "" {
		return nil
	}
	entries, _ := os.ReadDir(t.CAPath) // loadRoots reports that it found nothing
	var files []string
	for _, e := range entries {
		files = append(files, filepath.Join(t.CAPath, e.Name()))
	}
	return files
}

// loadRoots returns nil for the system's roots.
func (t TLS) loadRoots() (*x509.CertPool, error) {
	if t.CAFile == "" && t.CAPath == "" {
		return nil, nil
	}
	files := t.rootFiles()
	if len(files) > maxCAFiles {
		return nil, fmt.Errorf("%s has more than the limit of %d files; name a directory with only CA certificates", t.CAPath, maxCAFiles)
	}
	pool, found := x509.NewCertPool(), false
	for _, path := range files {
		pem, err := textfile.Read(path, maxPEMSize)
		if err != nil && t.CAFile != "" {
			return nil, fmt.Errorf("%w; name a readable file of PEM certificates", err)
		}
		found = pool.AppendCertsFromPEM(pem) || found
	}
	switch {
	case found:
		return pool, nil
	case t.CAFile != "":
		return nil, fmt.Errorf("%s holds no certificate; name a file of PEM certificates", t.CAFile)
	}
	return nil, fmt.Errorf("found no certificate in %s; name a readable directory of PEM files", t.CAPath)
}

// loadPair returns nil if there is no client certificate.
func (t TLS) loadPair() (*tls.Certificate, error) {
	if t.CertFile == "" && t.KeyFile == "" {
		return nil, nil
	}
	var pems [2][]byte
	for i, path := range []string{t.CertFile, t.KeyFile} {
		var err error
		if pems[i], err = textfile.Read(path, maxPEMSize); err != nil {
			return nil, fmt.Errorf("%w; name a readable PEM file", err)
		}
	}
	pair, err := tls.X509KeyPair(pems[0], pems[1])
	if err != nil {
		return nil, fmt.Errorf("%w; name a PEM certificate and its unencrypted key", err)
	}
	return &pair, nil
}

// certificates is the last good content of a server's TLS files.
type certificates struct {
	files TLS
	roots *x509.CertPool
	pair  *tls.Certificate

	rootStamps, pairStamps []os.FileInfo
	nextRootCheck          time.Time
}

// refresh reloads what has changed on disk. What does not load, such as a new
// certificate whose key is still the old one, is tried again at the next call.
func (c *certificates) refresh() (changed bool, err error) {
	first := c.nextRootCheck.IsZero()
	if now := time.Now(); c.files.CAFile != "" || !now.Before(c.nextRootCheck) {
		c.nextRootCheck = now.Add(caPathEvery)
		if stamps := stat(c.files.rootFiles()...); first || !sameStamps(stamps, c.rootStamps) {
			var roots *x509.CertPool
			if roots, err = c.files.loadRoots(); err == nil {
				c.roots, c.rootStamps, changed = roots, stamps, true
			}
		}
	}
	if stamps := stat(c.files.CertFile, c.files.KeyFile); first || !sameStamps(stamps, c.pairStamps) {
		pair, err := c.files.loadPair()
		if err != nil {
			return changed, err
		}
		c.pair, c.pairStamps, changed = pair, stamps, true
	}
	return changed, err
}

func (c *certificates) config() *tls.Config {
	config := &tls.Config{
		MinVersion: tls.VersionTLS12, RootCAs: c.roots, ServerName: c.files.ServerName,
		InsecureSkipVerify: c.files.SkipVerify, //nolint:gosec // The operator asked for it.
	}
	if pair := c.pair; pair != nil {
		// Presented whichever CAs the server lists, so that its error names the cause.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	}
	return config
}

// stat leaves out the files that cannot be examined.
func stat(paths ...string) []os.FileInfo {
	var stamps []os.FileInfo
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			stamps = append(stamps, info)
		}
	}
	return stamps
}

func sameStamps(a, b []os.FileInfo) bool {
	return slices.EqualFunc(a, b, func(x, y os.FileInfo) bool {
		return os.SameFile(x, y) && x.Size() == y.Size() && x.ModTime().Equal(y.ModTime())
	})
}
