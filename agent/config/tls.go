package config

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"

	"regkeep/tokens/textfile"
)

const maxCAFiles = 5000

// TLS is how to authenticate one server, and to it.
type TLS struct {
	CAFile, CAPath    string // CAFile wins; with neither, the system's roots
	CertFile, KeyFile string
	ServerName        string
	SkipVerify        bool
}

// RootFiles lists the files that LoadRoots reads.
func (t TLS) RootFiles() []string {
	if t.CAFile != "" {
		return []string{t.CAFile}
	}
	if t.CAPath == "" {
		return nil
	}
	entries, _ := os.ReadDir(t.CAPath) // LoadRoots reports that it found nothing
	var files []string
	for _, e := range entries {
		files = append(files, filepath.Join(t.CAPath, e.Name()))
	}
	return files
}

// LoadRoots returns nil for the system's roots.
func (t TLS) LoadRoots() (*x509.CertPool, error) {
	if t.CAFile == "" && t.CAPath == "" {
		return nil, nil
	}
	files := t.RootFiles()
	if len(files) > maxCAFiles {
		return nil, fmt.Errorf("%s has more than the limit of %d files; name a directory with only CA certificates", t.CAPath, maxCAFiles)
	}
	pool, found := x509.NewCertPool(), false
	for _, path := range files {
		pem, err := textfile.Read(path, textfile.MaxPEMSize)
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

// LoadPair returns nil if there is no client certificate.
func (t TLS) LoadPair() (*tls.Certificate, error) {
	if t.CertFile == "" && t.KeyFile == "" {
		return nil, nil
	}
	return textfile.ReadKeyPair(t.CertFile, t.KeyFile)
}
