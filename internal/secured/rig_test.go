package secured

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/binary"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-fabric/weft/fabric"
	_ "github.com/weft-fabric/weft/prov/auto"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = time.Minute

var (
	plain     = fabric.DomainConfig{}
	encrypted = fabric.DomainConfig{Encrypt: true}
)

func must[T any](v T, err error) T { // any: whatever a call returns
	if err != nil {
		panic(err)
	}
	return v
}

type text struct {
	sync.Mutex
	b bytes.Buffer
}

func (s *text) Write(p []byte) (int, error) {
	s.Lock()
	defer s.Unlock()
	return s.b.Write(p)
}

func (s *text) String() string {
	s.Lock()
	defer s.Unlock()
	return s.b.String()
}

type node struct {
	fabric.Endpoint
	t   *testing.T
	av  fabric.AddressVector
	log text
}

func open(t *testing.T, provider string, cfg fabric.DomainConfig, ec fabric.EndpointConfig) *node {
	n := &node{t: t}
	cfg.Interface, cfg.Logger = "lo", slog.New(slog.NewTextHandler(&n.log, nil))
	domain := must(must(fabric.Discover(fabric.Hints{Provider: provider, Config: cfg}))[0].Open())
	t.Cleanup(func() { _ = domain.Close() }) // which tells of the links that a test has broken
	n.av = must(domain.OpenAddressVector())
	ec.CQ, ec.Addresses = must(domain.OpenCQ(fabric.CQConfig{})), n.av
	n.Endpoint = must(domain.OpenEndpoint(ec))
	return n
}

func client(t *testing.T, cfg fabric.DomainConfig) *node {
	return open(t, "sockets", cfg, fabric.EndpointConfig{})
}

func server(t *testing.T, cfg fabric.DomainConfig, key string) *node {
	return open(t, "sockets", cfg, fabric.EndpointConfig{Listen: "127.0.0.1:0", Key: key})
}

func (n *node) address() string { return n.Name().Parts().WellKnown }

func (n *node) insert(address, key string) fabric.Peer {
	return must(n.av.Insert(must(fabric.ParseName(address)).WithKey(key)))
}

// do makes one post, and waits for it.
func (n *node) do(post func(fabric.Request) error) (fabric.Completion, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	req := must(n.NewRequest())
	if err := post(req); err != nil {
		return fabric.Completion{}, err
	}
	done, err := req.Wait(ctx)
	require.NoError(n.t, ctx.Err())
	return done[0], err
}

func (n *node) send(to fabric.Peer, b []byte) error {
	_, err := n.do(func(r fabric.Request) error { return n.Send(b, fabric.SendOp{To: to, Request: r}) })
	return err
}

func (n *node) recv(from fabric.Peer, b []byte) (fabric.Completion, error) {
	return n.do(func(r fabric.Request) error { return n.Recv(b, fabric.RecvOp{From: from, Request: r}) })
}

// greet sends a message, and returns the handle under which it has arrived.
func (n *node) greet(to fabric.Peer, at *node) fabric.Peer {
	n.t.Helper()
	require.NoError(n.t, n.send(to, []byte("hello")))
	got := make([]byte, 5)
	c, err := at.recv(fabric.AnyPeer, got)
	require.NoError(n.t, err)
	require.Equal(n.t, "hello", string(got))
	return c.Peer
}

func (n *node) tls(p fabric.Peer) *tls.ConnectionState { return must(n.PeerInfo(p)).TLS }

func (n *node) logs(want string) {
	n.t.Helper()
	require.Eventually(n.t, func() bool { return strings.Contains(n.log.String(), want) }, patience, time.Millisecond, "%q in %s", want, &n.log)
}

// proxy listens on loopback, and has serve stand between each dialer and the target.
func proxy(t *testing.T, target string, serve func(dialer, acceptor net.Conn)) string {
	l := must(net.Listen("tcp", "127.0.0.1:0"))
	var running sync.WaitGroup
	running.Go(func() {
		for {
			dialer, err := l.Accept()
			if err != nil {
				return
			}
			acceptor, err := net.Dial("tcp", target)
			if err != nil {
				_ = dialer.Close()
				continue
			}
			hangUp := func() { _, _ = dialer.Close(), acceptor.Close() }
			context.AfterFunc(t.Context(), hangUp)
			running.Go(func() { serve(dialer, acceptor); hangUp() })
		}
	})
	t.Cleanup(func() { _ = l.Close(); running.Wait() })
	return l.Addr().String()
}

// relay copies both ways, until one ends.
func relay(a, b io.ReadWriter) {
	ended := make(chan struct{}, 2)
	go func() { _, _ = io.Copy(a, b); ended <- struct{}{} }()
	go func() { _, _ = io.Copy(b, a); ended <- struct{}{} }()
	<-ended
}

type duplex struct {
	io.Reader
	io.Writer
}

// askForTLS is the message that starts TLS, from either side.
const askForTLS = "WEFT\x02\x05\x00\x00"

func readRecord(r io.Reader) ([]byte, error) {
	record := make([]byte, 5)
	if _, err := io.ReadFull(r, record); err != nil {
		return nil, err
	}
	record = append(record, make([]byte, binary.BigEndian.Uint16(record[3:]))...)
	_, err := io.ReadFull(r, record[5:])
	return record, err
}

type authority struct {
	cert *x509.Certificate
	key  ed25519.PrivateKey
	pool *x509.CertPool
}

func newAuthority() *authority {
	a := &authority{pool: x509.NewCertPool()}
	c := a.sign(&x509.Certificate{Subject: pkix.Name{CommonName: "root"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign})
	a.cert, a.key = c.Leaf, c.PrivateKey.(ed25519.PrivateKey)
	a.pool.AddCert(a.cert)
	return a
}

func (a *authority) sign(template *x509.Certificate) tls.Certificate {
	public, key, _ := ed25519.GenerateKey(nil)
	template.NotAfter = time.Now().Add(time.Hour)
	parent, signer := a.cert, a.key
	if parent == nil {
		parent, signer = template, key
	}
	der := must(x509.CreateCertificate(rand.Reader, template, parent, public, signer))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: must(x509.ParseCertificate(der))}
}

func (a *authority) issue(name string, hosts ...string) tls.Certificate {
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}}
	for _, h := range hosts {
		if ip := net.ParseIP(h); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, h)
		}
	}
	return a.sign(template)
}

// mutual is for one that shows a certificate in both roles, and demands one.
func (a *authority) mutual(name string, hosts ...string) fabric.DomainConfig {
	return fabric.DomainConfig{TLS: &tls.Config{
		Certificates: []tls.Certificate{a.issue(name, hosts...)}, RootCAs: a.pool, ClientCAs: a.pool, ClientAuth: tls.RequireAndVerifyClientCert,
	}}
}

func verifiedName(s *tls.ConnectionState) string { return s.VerifiedChains[0][0].Subject.CommonName }
