package engine

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A rig is one endpoint on a simNet, whose peers the test plays by hand.
type rig struct {
	*simHost
	t    testing.TB
	net  *simNet
	log  bytes.Buffer
	done []fabric.Completion
}

func newRig(t testing.TB, net *simNet, dc fabric.DomainConfig, ec fabric.EndpointConfig) *rig {
	r := &rig{t: t, net: net}
	dc.Logger = slog.New(slog.NewTextHandler(&r.log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	r.simHost = net.host(dc, ec, fabric.CQConfig{ManualProgress: true, Spin: 1000 * time.Hour}) // nobody would end a sleep
	t.Cleanup(r.kill)
	return r
}

func plainRig(t testing.TB, net *simNet) *rig {
	return newRig(t, net, fabric.DomainConfig{}, fabric.EndpointConfig{})
}

// run polls until the endpoint has nothing to do.
func (r *rig) run() {
	for before := ^r.net.events; before != r.net.events; {
		before = r.net.events
		var into [16]fabric.Completion
		r.ep.loop.PollFullyNext()
		n, err := r.cq.Read(into[:])
		check(err)
		r.done = append(r.done, into[:n]...)
		r.net.events += uint64(n)
	}
}

// runAll lets the medium and the endpoints work until all are idle, or for a
// number of rounds that no test needs.
func runAll(rigs ...*rig) {
	net := rigs[0].net
	for i, before := 0, ^net.events; before != net.events && i < 1000; i++ {
		before = net.events
		runRound(rigs...)
	}
}

func runRound(rigs ...*rig) {
	for _, w := range slices.Clone(rigs[0].net.wires) {
		w.step(true)
	}
	for _, r := range rigs {
		r.run()
	}
}

// pass lets time go by, in steps that no timer of a link outlasts by much.
func (r *rig) pass(d time.Duration) {
	for r.run(); d > 0; d -= grace {
		r.net.now += min(d, grace)
		r.run()
	}
}

// giveUp cancels operations, and lets their grace go by.
func (r *rig) giveUp(context uint64) {
	check(r.ep.Cancel(context))
	r.pass(grace)
}

// take returns the completions since the last call.
func (r *rig) take() []fabric.Completion {
	r.run()
	done := r.done
	r.done = nil
	return done
}

func (r *rig) one() fabric.Completion {
	r.t.Helper()
	done := r.take()
	require.Len(r.t, done, 1)
	return done[0]
}

func (r *rig) insert(name fabric.Name) fabric.Peer {
	h, err := r.av.Insert(name)
	check(err)
	return h
}

// close closes the endpoint, and lets the linger time pass if it waits.
func (r *rig) close() {
	r.port.pause = func() { r.net.now += 10 * time.Second }
	_ = r.ep.Close() // the peer may have taken nothing
}

// A rawPeer is the far end of a link. It knows the protocol from docs/protocol.md,
// and takes no code for it from the engine.
type rawPeer struct {
	rig *rig
	w   *simWire
}

func (r *rig) dialIn() *rawPeer {
	w := r.net.newWire(nil)
	w.join(r.port)
	return &rawPeer{r, w}
}

// answer takes the connection that the endpoint has just dialed.
func (r *rig) answer() *rawPeer {
	w := r.port.wires[len(r.port.wires)-1]
	w.join(nil)
	r.run()
	return &rawPeer{r, w.peer}
}

func (p *rawPeer) write(pieces ...[]byte) {
	if !p.dropped() {
		p.w.peer.arrived = append(p.w.peer.arrived, slices.Concat(pieces...)...)
	}
	p.rig.run()
}

func (p *rawPeer) read() []byte {
	p.rig.run()
	b := slices.Concat(p.w.arrived, p.w.flight)
	p.w.arrived, p.w.flight, p.w.landed, p.w.read = nil, nil, p.w.given, p.w.given
	return b
}

func (p *rawPeer) dropped() bool { return p.w.peer.closed || p.w.peer.shut }

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(s), ""))
	check(err)
	return b
}

func rawMAC(key [16]byte, purpose string, transcript ...[]byte) []byte {
	digest := sha256.Sum256(slices.Concat(transcript...))
	h := hmac.New(sha256.New, key[:])
	h.Write([]byte(purpose))
	h.Write(digest[:])
	return h.Sum(nil)
}

func rawGreeting(kind byte, body ...[]byte) []byte {
	b := slices.Concat(body...)
	return append(le.AppendUint16([]byte{'W', 'E', 'F', 'T', 1, kind}, uint16(len(b))), b...)
}

// rawTerms are serial 1, a window of 64 KiB and a depth of 8.
var rawTerms = unhex("0100000000000000 00000100 08000000")

// A persona is who a raw dialer says it is.
type persona struct {
	secret [16]byte // that it signs with
	claim  []byte
	ticket []byte
	newer  bool // it speaks version 2
}

func nameClaim(secret [16]byte) []byte {
	sum := sha256.Sum256(append([]byte("weft name "), secret[:]...))
	return sum[:16]
}

// rawName is the name of an endpoint that only a test can answer for.
func rawName(secret [16]byte) fabric.Name {
	name, err := fabric.NameParts{Secret: secret, Addresses: []fabric.Address{{Transport: "sim", Addr: "raw"}}}.Name()
	check(err)
	return name
}

// prove runs a dialer's handshake with this secret for the endpoint, and returns the verdict.
func (p *rawPeer) prove(theirs [16]byte, as persona) byte {
	fresh := make([]byte, 48)
	p.rig.net.random(fresh)
	if as.ticket == nil {
		as.ticket = fresh[32:]
	}
	var count []byte
	if as.newer {
		copy(fresh[10:], "weft+\x02")
		count = []byte{byte(len(as.claim) / 16)}
	}
	hello := rawGreeting(1, fresh[:32])
	p.write(hello)
	challenge := p.read()
	proof := rawGreeting(3, rawTerms, []byte{0}, as.ticket, count, as.claim, make([]byte, 64))
	if as.newer {
		proof[4] = 2
	}
	proof = proof[:len(proof)-64]
	p.write(proof, rawMAC(theirs, "weft dialer ", hello, challenge, proof), rawMAC(as.secret, "weft own ", hello, challenge, proof))
	if p.w.peer.conn.state == connWaiting {
		p.rig.net.now += time.Second
	}
	verdict := p.read()
	require.Len(p.rig.t, verdict, 25)
	return verdict[24]
}

// admit returns a peer that is inserted and has a link, and its handle.
func (r *rig) admit(id byte) (*rawPeer, fabric.Peer) { return r.admitAs(id, 1) }

func (r *rig) admitAs(id, version byte) (*rawPeer, fabric.Peer) {
	secret := [16]byte{id}
	h, p := r.insert(rawName(secret)), r.dialIn()
	require.Zero(r.t, p.prove(r.ep.identity.Secret, persona{secret: secret, claim: nameClaim(secret), newer: version == 2}))
	return p, h
}

// challenge answers a hello as an acceptor with this secret and realm.
func (p *rawPeer) challenge(hello []byte, secret [16]byte, realm []byte) {
	m := rawGreeting(2, bytes.Repeat([]byte{7}, 32), realm, make([]byte, 32))
	m = m[:len(m)-32]
	p.write(m, rawMAC(secret, "weft acceptor ", hello, m))
}

func rawFrame(kind wire.Kind, flags wire.Flags, channel uint16, a, b, c uint64, payload ...[]byte) []byte {
	body := slices.Concat(payload...)
	f := le.AppendUint32(le.AppendUint16([]byte{byte(kind), byte(flags)}, channel), uint32(len(body)))
	return slices.Concat(f, words(a, b, c), body)
}

func words(values ...uint64) (b []byte) {
	for _, v := range values {
		b = le.AppendUint64(b, v)
	}
	return b
}

// sender returns the handle under which the peer's messages arrive.
func (p *rawPeer) sender() fabric.Peer {
	p.rig.take()
	// A fuzzed peer may have left messages, but not with a tag that it cannot know.
	tag := rand.Uint64()
	check(p.rig.ep.Recv(nil, fabric.RecvOp{Tag: tag}))
	p.write(rawFrame(wire.KindEager, 0, 0, tag, 0, 0))
	return p.rig.one().Peer
}
