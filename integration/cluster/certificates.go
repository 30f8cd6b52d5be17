package cluster

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"time"
)

// CA is a certificate authority that lives as long as the test.
type CA struct {
	// File holds its certificate.
	File string

	s    *Sandbox
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// KeyPair names the PEM files of a certificate and its key.
type KeyPair struct{ CertFile, KeyFile string }

// NewCA returns an authority that nothing trusts yet.
func (s *Sandbox) NewCA() *CA {
	s.t.Helper()
	ca := &CA{s: s}
	template := &x509.Certificate{IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	var files KeyPair
	ca.cert, ca.key, files = ca.sign(template, "ca")
	ca.File = files.CertFile
	return ca
}

// IssueClient returns a certificate that is good for a client only.
func (ca *CA) IssueClient() KeyPair {
	ca.s.t.Helper()
	return ca.IssueClientNamed("")
}

// IssueClientNamed is [CA.IssueClient] with a common name.
func (ca *CA) IssueClientNamed(name string) KeyPair {
	ca.s.t.Helper()
	_, _, files := ca.sign(&x509.Certificate{
		Subject: pkix.Name{CommonName: name}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, "client")
	return files
}

func (ca *CA) issueServer(host string) KeyPair {
	ca.s.t.Helper()
	_, _, files := ca.sign(&x509.Certificate{
		IPAddresses: []net.IP{net.ParseIP(host)},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, "server")
	return files
}

// sign completes template and writes it out. An authority's first certificate signs itself.
func (ca *CA) sign(template *x509.Certificate, kind string) (*x509.Certificate, *ecdsa.PrivateKey, KeyPair) {
	s := ca.s
	s.t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	s.must(err)
	name := s.unique(kind)
	template.Subject = pkix.Name{CommonName: cmp.Or(template.Subject.CommonName, name)}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	parent, signer := ca.cert, ca.key
	if parent == nil {
		parent, signer = template, key
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	s.must(err)
	cert, err := x509.ParseCertificate(certDER)
	s.must(err)
	keyDER, err := x509.MarshalECPrivateKey(key)
	s.must(err)
	return cert, key, KeyPair{
		CertFile: s.WriteFile("tls/"+name+".pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER}))),
		KeyFile:  s.WriteFile("tls/"+name+"-key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER}))),
	}
}

// clientConfig trusts this authority alone, and presents a certificate from it.
func (ca *CA) clientConfig() *tls.Config {
	ca.s.t.Helper()
	files := ca.IssueClient()
	pair, err := tls.LoadX509KeyPair(files.CertFile, files.KeyFile)
	ca.s.must(err)
	roots := x509.NewCertPool()
	roots.AddCert(ca.cert)
	return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}
}
