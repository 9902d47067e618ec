package encrypt

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

// Check reports what is wrong with a caller's config, which may be nil.
func Check(caller *tls.Config) error {
	if caller != nil && caller.MaxVersion != 0 && caller.MaxVersion < tls.VersionTLS13 {
		return errors.New("TLS.MaxVersion rules out TLS 1.3, which is the only version that weft speaks")
	}
	return nil
}

// restrict returns a copy of a config, which may be nil, as a link needs it. With no resumption,
// each link is checked against the certificates of its day.
func restrict(caller *tls.Config) *tls.Config {
	c := new(tls.Config)
	if caller != nil {
		c = caller.Clone()
	}
	c.MinVersion, c.SessionTicketsDisabled, c.DynamicRecordSizingDisabled = tls.VersionTLS13, true, true
	return c
}

// throwaway is the certificate of a side that has none. It vouches for nothing.
var throwaway = sync.OnceValues(func() (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{NotAfter: time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
})

func acceptorConfig(caller *tls.Config) *tls.Config {
	c := restrict(caller)
	if caller == nil {
		c.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return throwaway() }
		return c
	}
	if c.ClientAuth == tls.NoClientCert { // for certifier alone, so the caller's check is still not called
		c.ClientAuth, c.VerifyPeerCertificate = tls.RequestClientCert, nil
	}
	if choose := c.GetConfigForClient; choose != nil {
		c.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			chosen, err := choose(hello)
			if chosen == nil || err != nil {
				return nil, err
			}
			return acceptorConfig(chosen), nil
		}
	}
	return c
}

// serverName is the host for which the peer with a well-known name needs a certificate.
// It is empty for an ephemeral name, unless the caller has chosen one.
func serverName(caller *tls.Config, wellKnown string) string {
	if caller.ServerName != "" {
		return caller.ServerName
	}
	host, _, _ := net.SplitHostPort(wellKnown)
	return host
}

// dialerConfig stores in chains those that crypto/tls has not verified by itself.
func dialerConfig(caller *tls.Config, wellKnown string, chains *[][]*x509.Certificate) *tls.Config {
	c := restrict(caller)
	if caller == nil {
		c.InsecureSkipVerify = true // the proofs that follow, over Binding, say who is there
		return c
	}
	if c.ServerName = serverName(caller, wellKnown); c.ServerName != "" || c.InsecureSkipVerify {
		return c
	}
	// crypto/tls checks a chain only together with a host name.
	c.InsecureSkipVerify, c.VerifyPeerCertificate = true, nil
	c.VerifyConnection = func(state tls.ConnectionState) (err error) {
		if *chains, err = verify(caller, state.PeerCertificates); err != nil {
			return err
		}
		state.VerifiedChains = *chains
		return runChecks(caller, state)
	}
	return c
}

func runChecks(caller *tls.Config, state tls.ConnectionState) error {
	if caller.VerifyPeerCertificate != nil {
		var raw [][]byte
		for _, c := range state.PeerCertificates {
			raw = append(raw, c.Raw)
		}
		if err := caller.VerifyPeerCertificate(raw, state.VerifiedChains); err != nil {
			return err
		}
	}
	if caller.VerifyConnection != nil {
		return caller.VerifyConnection(state)
	}
	return nil
}

// verify checks a peer's certificates as those of a server, whatever its host.
func verify(caller *tls.Config, certs []*x509.Certificate) ([][]*x509.Certificate, error) {
	if len(certs) == 0 {
		return nil, errors.New("it showed no certificate")
	}
	opts := x509.VerifyOptions{Roots: caller.RootCAs, Intermediates: x509.NewCertPool()}
	if caller.Time != nil {
		opts.CurrentTime = caller.Time()
	}
	for _, c := range certs[1:] {
		opts.Intermediates.AddCert(c)
	}
	chains, err := certs[0].Verify(opts)
	if err != nil {
		return nil, &tls.CertificateVerificationError{UnverifiedCertificates: certs, Err: err}
	}
	return chains, nil
}

// certifier returns what holds a dialer to the check that a dial to it would make. Without
// that, one could get around a well-known name's certificate by dialing first, and claiming the name.
func certifier(caller *tls.Config, certs []*x509.Certificate) func(wellKnown string) error {
	if caller == nil || caller.InsecureSkipVerify {
		return nil
	}
	var leaf *x509.Certificate
	_, unverified := verify(caller, certs)
	if unverified == nil {
		leaf = certs[0]
	}
	return func(wellKnown string) error {
		err := unverified
		if err == nil {
			err = leaf.VerifyHostname(serverName(caller, wellKnown))
		}
		if err != nil {
			return fmt.Errorf("it says that it is %s, and lacks a certificate for that: %w", wellKnown, err)
		}
		return nil
	}
}
