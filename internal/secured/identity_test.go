package secured

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/stream"
)

func TestCertificatesInBothRolesOnEveryTransport(t *testing.T) {
	ca := newAuthority()
	for _, provider := range []string{"sockets", "shm", "auto"} {
		a := open(t, provider, ca.mutual("a"), fabric.EndpointConfig{})
		b := open(t, provider, ca.mutual("b", "localhost"), fabric.EndpointConfig{Listen: "127.0.0.1:0"})
		c := open(t, provider, ca.mutual("c"), fabric.EndpointConfig{})
		toB, toA := a.insert(strings.Replace(b.address(), "127.0.0.1", "localhost", 1), ""), must(c.av.Insert(a.Name()))
		aAtB, cAtA := a.greet(toB, b), c.greet(toA, a)
		require.Equal(t, []string{"b", "a", "a", "c"},
			[]string{verifiedName(a.tls(toB)), verifiedName(b.tls(aAtB)), verifiedName(c.tls(toA)), verifiedName(a.tls(cAtA))})
		require.Equal(t, "localhost", b.tls(aAtB).ServerName)
		require.EqualValues(t, tls.VersionTLS13, a.tls(toB).Version)

		payload, got := bytes.Repeat([]byte(marker), 1<<18), make([]byte, len(marker)<<18)
		require.NoError(t, a.Send(payload, fabric.SendOp{To: toB, Flags: fabric.Quiet}))
		must(b.recv(aAtB, got))
		require.True(t, bytes.Equal(payload, got))
		require.Zero(t, a.Stats().Direct+b.Stats().Direct)

		outsider := open(t, provider, plain, fabric.EndpointConfig{})
		require.ErrorContains(t, outsider.send(outsider.insert(b.address(), ""), nil), "certificate required")
		b.logs("didn't provide a certificate")
	}
}

func TestWrongCertificatesAreRefused(t *testing.T) {
	ca, other := newAuthority(), newAuthority()
	a := client(t, ca.mutual("a"))
	refused := func(b *node) error {
		err := a.send(must(a.av.Insert(b.Name())), nil)
		require.ErrorIs(t, err, fabric.ErrNotAdmitted)
		b.logs("bad certificate")
		return err
	}
	require.ErrorAs(t, refused(server(t, ca.mutual("b", "elsewhere.test"), "")), new(x509.HostnameError))
	require.ErrorAs(t, refused(server(t, other.mutual("b", "127.0.0.1"), "")), new(x509.UnknownAuthorityError))
	require.ErrorAs(t, refused(client(t, other.mutual("ephemeral"))), new(x509.UnknownAuthorityError))
	require.ErrorAs(t, refused(client(t, encrypted)), new(*tls.CertificateVerificationError))

	picky, errPicky := ca.mutual("picky"), errors.New("not that one")
	picky.TLS.VerifyPeerCertificate = func(_ [][]byte, chains [][]*x509.Certificate) error {
		if len(chains) > 0 {
			return errPicky
		}
		return nil
	}
	a = client(t, picky)
	require.ErrorIs(t, refused(client(t, ca.mutual("ephemeral"))), errPicky)
}

func TestDialerNeedsTheCertificateOfTheNameThatItClaims(t *testing.T) {
	ca := newAuthority()
	for _, auth := range []tls.ClientAuthType{tls.NoClientCert, tls.RequireAndVerifyClientCert} {
		cfg := ca.mutual("hub", "127.0.0.1")
		cfg.TLS.ClientAuth = auth
		hub := server(t, cfg, "")
		honest, early, late := server(t, ca.mutual("honest", "127.0.0.1"), ""), server(t, ca.mutual("early"), ""), server(t, ca.mutual("late"), "")

		inserted := hub.insert(honest.address(), "")
		require.Equal(t, inserted, honest.greet(honest.insert(hub.address(), ""), hub))

		stranger := early.greet(early.insert(hub.address(), ""), hub)
		require.NotEqual(t, stranger, hub.insert(early.address(), ""))

		hub.insert(late.address(), "")
		require.ErrorContains(t, late.send(late.insert(hub.address(), ""), nil), "no certificate that it accepts")
		hub.logs("lacks a certificate")
	}
}

func TestCallbacksRotateCertificatesAndMayBlock(t *testing.T) {
	ca := newAuthority()
	var current atomic.Pointer[tls.Certificate]
	entered := make(chan struct{})
	inner := &tls.Config{GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if hello.ServerName == "slow" {
			close(entered)
			<-hello.Context().Done()
		}
		return current.Load(), nil
	}}
	b := server(t, fabric.DomainConfig{TLS: &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return inner, nil }}}, "")
	slow := client(t, fabric.DomainConfig{TLS: &tls.Config{ServerName: "slow"}})
	require.NoError(t, slow.Recv(nil, fabric.RecvOp{From: slow.insert(b.address(), "")}))
	<-entered

	for _, name := range []string{"old", "new"} {
		current.Store(new(ca.issue(name, "127.0.0.1")))
		a := client(t, fabric.DomainConfig{TLS: &tls.Config{RootCAs: ca.pool}})
		to := a.insert(b.address(), "")
		a.greet(to, b)
		require.Equal(t, name, verifiedName(a.tls(to)))
	}
}

func TestKeysChangeWithoutARestart(t *testing.T) {
	for _, cfg := range []fabric.DomainConfig{plain, encrypted} {
		b := server(t, cfg, "old")
		admits := func(key string) bool {
			a := client(t, cfg)
			err := a.send(a.insert(b.address(), key), nil)
			if err != nil {
				require.ErrorIs(t, err, fabric.ErrNotAdmitted)
			} else {
				must(b.recv(fabric.AnyPeer, nil))
			}
			return err == nil
		}
		lasting := client(t, cfg)
		to := lasting.insert(b.address(), "old")
		lasting.greet(to, b)
		require.False(t, admits("new"))

		require.NoError(t, b.SetKeys("new", "older", "old"))
		require.Equal(t, b.Name().WithKey("new"), b.Name())
		require.Equal(t, []bool{true, true, true, false, false}, []bool{admits("new"), admits("old"), admits("older"), admits("other"), admits("")})
		for _, key := range []string{"old", "new"} { // it is known under either when it dials
			c := server(t, cfg, "c")
			inserted := c.insert(b.address(), key)
			require.Equal(t, inserted, b.greet(b.insert(c.address(), "c"), c))
		}

		require.NoError(t, b.SetKeys("new"))
		require.Equal(t, []bool{true, false}, []bool{admits("new"), admits("old")})
		lasting.greet(to, b)

		require.ErrorIs(t, b.SetKeys("a", "b", "c", "d", "e"), fabric.ErrInvalid)
		require.ErrorIs(t, lasting.SetKeys("a"), fabric.ErrInvalid)
	}
}

func TestStreamsTellCertificatesAndChangeKeys(t *testing.T) {
	ca := newAuthority()
	mux := func(address, name string) *stream.Mux {
		m := must(stream.Open(address, stream.Config{Key: "old", Hints: fabric.Hints{Provider: "sockets", Config: ca.mutual(name, "127.0.0.1")}}))
		t.Cleanup(func() { _ = m.Close() })
		return m
	}
	a, b := mux("", "a"), mux("127.0.0.1:0", "b")
	l := must(b.Listen())
	require.NoError(t, b.SetKeys("new"))
	_, err := a.Dial(t.Context(), l.Addr().String())
	require.ErrorIs(t, err, fabric.ErrNotAdmitted)
	require.NoError(t, a.SetKeys("new"))
	require.Equal(t, "b", verifiedName(must(a.Dial(t.Context(), l.Addr().String())).(*stream.Conn).TLS()))
	require.Equal(t, "a", verifiedName(must(l.Accept()).(*stream.Conn).TLS()))
}
