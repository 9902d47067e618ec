package engine

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// This is what protocol version 2 adds, as docs/protocol.md gives it, and what a peer of
// version 1 gets in its place.

const (
	fixedHello2 = `5745465401012000
		d2d2d2d2d2d2d2d2d2d2 776566742b 02
		d1d1d1d1d1d1d1d1d1d1d1d1d1d1d1d1`
	fixedChallenge2 = `5745465402025000
		a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2
		a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1
		a3a3a3a3a3a3a3a3a3a3a3a3a3a3a3a3
		d81d33e2c6018c33c1b39c7f3e98838bd6f4569958d6480b7d74e11c1b3a8ef4`
	fixedProof2 = `5745465402037200
		01000000000000000010000003000000
		00
		20cba14ff77bfa843a1cb69001e7f35b
		01 f355ce3158fbf8a754c4f49f67e0851b
		a5bca158adefdd1eb72dad665443f75fe5149cd42867e57e024976e15dac9a83
		0318434cbfbe210f3b104d7013757edb9bbe385d417414607fcd650426774e7e`
)

func TestVersion2Handshake(t *testing.T) {
	dialer := fixedRig(t, fabric.EndpointConfig{Listen: "192.0.2.2:7", Key: "dialer", Window: 4096, Depth: 3}, 0xd0)
	acceptor := fixedRig(t, fabric.EndpointConfig{Listen: "192.0.2.1:7", Key: "acceptor", Window: 2048, Depth: 5}, 0xa0)
	dialer.ep.identity.Newest, acceptor.ep.identity.Newest = handshake.Version2, handshake.Version2

	require.NoError(t, dialer.ep.Recv(nil, fabric.RecvOp{From: dialer.insertKeyed("192.0.2.1:7", "acceptor")}))
	p := dialer.answer()
	p.expect(fixedHello2)
	p.say(fixedChallenge2)
	p.expect(fixedProof2)
	p.say(fixedVerdict)
	require.Equal(t, handshake.Version2, p.w.peer.conn.link.version)

	h, p := acceptor.insertKeyed("192.0.2.2:7", "dialer"), acceptor.dialIn()
	p.say(fixedHello2)
	p.expect(fixedChallenge2)
	p.say(fixedProof2)
	p.expect(fixedVerdict)
	require.Equal(t, h, p.sender())
	require.Equal(t, handshake.Version2, p.w.peer.conn.link.version)
}

func TestADialerOfVersion1GetsItsOwnHandshake(t *testing.T) {
	r := fixedRig(t, fabric.EndpointConfig{Listen: "192.0.2.1:7", Key: "acceptor", Window: 2048, Depth: 5}, 0xa0)
	r.ep.identity.Newest = handshake.Version2
	p := r.dialIn()
	p.say(fixedHello)
	p.expect(fixedChallenge)
	p.say(fixedProof)
	p.expect(fixedVerdict)
}

const (
	shortTimeout = time.Second

	// These lack the id at their end.
	announceFour = "02 00 0000 08000000" + wTag + w0
	withdrawIt   = "06 00 0000 00000000" + wTag + w0
	abortIt      = "0e 00 0000 00000000" + w0 + w0
	doneOK       = "05 00 0000 00000000" + w0 + w0
	doneCanceled = "05 00 0000 00000000" + w1 + w0
	putItBack    = "0f 00 0000 00000000" + wTheirs + w0
	fetchAndKeep = "03 02 0000 00000000" + wTheirs + w4
)

func versionRig(t *testing.T, version byte) (*rig, *rawPeer, fabric.Peer) {
	r := newRig(t, newSimNet(1), fabric.DomainConfig{PeerTimeout: shortTimeout}, fabric.EndpointConfig{EagerLimit: 2})
	r.ep.dom.world.random = func(b []byte) { copy(b, bytes.Repeat([]byte{0xa2}, len(b))) }
	p, h := r.admitAs(1, version)
	return r, p, h
}

// announced has the endpoint send four bytes, and returns their id.
func (p *rawPeer) announced(h fabric.Peer) string {
	check(p.rig.ep.Send([]byte("weft"), fabric.SendOp{To: h, Tag: fixedTag}))
	return p.expect(announceFour + "ID" + w4)
}

func (r *rig) requireIdle() {
	r.t.Helper()
	require.Empty(r.t, r.take())
	require.Empty(r.t, r.ep.liveOperations())
	require.Equal(r.t, 1, r.ep.Stats().Links)
}

func TestVersion2Sender(t *testing.T) {
	r, p, h := versionRig(t, 2)

	id := p.announced(h)
	r.giveUp(0)
	p.expect(withdrawIt + id + abortIt + id)
	require.ErrorIs(t, r.one().Err, fabric.ErrCanceled)
	p.say(fetchAndKeep + id)
	p.expect("") // a fetch that crosses an abort gets no data
	p.say(doneCanceled + id)
	r.requireIdle()

	id = p.announced(h)
	p.say(fetchAndKeep + id)
	p.expect("04 02 0000 04000000" + w0 + w0 + wTheirs + "77656674")
	p.say(putItBack + id)
	p.expect(doneCanceled + wTheirs)
	p.say("03 02 0000 00000000" + w8 + w0 + id)
	p.expect("04 02 0000 00000000" + w0 + w0 + w8)
	require.Empty(t, r.take())
	p.say(doneOK + id)
	require.NoError(t, r.one().Err)
	r.requireIdle()
}

func TestVersion2Receiver(t *testing.T) {
	r, p, _ := versionRig(t, 2)
	buf := make([]byte, 4)
	recv := func(n int) { check(r.ep.Recv(buf[:n], fabric.RecvOp{Tag: fixedTag})) }

	recv(4)
	p.say(announceFour + wTheirs + w4)
	id := p.expect("03 00 0000 00000000 ID" + w4 + wTheirs)
	p.say("04 00 0000 01000000" + w0 + w0 + id + "77" + abortIt + wTheirs)
	p.expect(doneCanceled + wTheirs)
	p.say(abortIt + wTheirs)
	p.expect("") // one that names nothing has been answered
	p.say("01 00 0000 02000000" + wTag + w0 + w0 + "6869")
	require.Equal(t, 2, r.one().Len)

	recv(2)
	p.say(announceFour + wTheirs + w4)
	id = p.expect("03 02 0000 00000000 ID" + w2 + wTheirs)
	r.giveUp(0)
	p.expect("0f 00 0000 00000000" + id + w0 + wTheirs)
	require.ErrorIs(t, r.one().Err, fabric.ErrCanceled)
	recv(0)
	p.say("04 02 0000 02000000" + w0 + w0 + id + "7765")
	p.expect("") // data that crosses a put back is dropped
	require.Equal(t, "hi", string(buf[:2]))
	p.say(doneCanceled + id)
	id = p.expect("03 02 0000 00000000 ID" + w0 + wTheirs)
	p.say("04 02 0000 00000000" + w0 + w0 + id)
	p.expect(doneOK + wTheirs)
	require.ErrorIs(t, r.one().Err, fabric.ErrTruncated)

	for size, ack := range map[uint64]bool{1 << 20: false, 1<<20 + 1: true} {
		check(r.ep.Recv(make([]byte, size), fabric.RecvOp{}))
		p.write(rawFrame(wire.KindAnnounce, 0, 0, 0, 0, size, words(size)))
		require.Equal(t, ack, wire.Parse(p.read()).Has(wire.Ack), "for %d bytes", size)
	}
}

var fixedRegion = fabric.HandleParts{Key: fixedKey, Len: 1 << 30}.Handle()

func TestVersion2Accesses(t *testing.T) {
	r, p, h := versionRig(t, 2)
	check(r.ep.Read(make([]byte, 2), fabric.RMAOp{Peer: h, Region: fixedRegion, Offset: 8}))
	id := p.expect(fixedRead)
	r.giveUp(0)
	p.expect(abortIt + id)
	require.ErrorIs(t, r.one().Err, fabric.ErrCanceled)
	p.say(doneCanceled + id)
	r.requireIdle()

	_, err := r.ep.Register(make([]byte, 16), fabric.RegionConfig{Access: fabric.RemoteWrite})
	require.NoError(t, err)
	p.say("09 08 0000 10000000" + wKey + w8 + wTheirs + w2 + wData + "0a 00 0000 01000000" + w0 + w0 + w0 + "68" + abortIt + wTheirs)
	p.expect(doneCanceled + wTheirs)
	r.requireIdle() // the write raises no completion
}

func TestVersion2Goodbye(t *testing.T) {
	const taken = "2200000000000000" // a header, and two bytes
	for flags, end := range map[string]func(*rig, fabric.Peer) error{
		"00": func(r *rig, _ fabric.Peer) error { return r.ep.Close() },
		"80": func(r *rig, h fabric.Peer) error { return r.ep.Disconnect(h) },
	} {
		r, p, h := versionRig(t, 2)
		p.say("01 00 0000 02000000" + wTag + w0 + w0 + "6869")
		r.port.pause = func() { p.w.step(true); r.net.now += lastLook }
		require.NoError(t, end(r, h))
		r.port.pause = nil
		p.expect("0d" + flags + "0000 00000000" + taken + w0 + w0)
	}
	for count, want := range map[string]error{taken: nil, "2100000000000000": fabric.ErrUndelivered} {
		for _, flags := range []string{"00", "80"} {
			r, p, h := versionRig(t, 2)
			check(r.ep.Send([]byte("hi"), fabric.SendOp{To: h, Flags: fabric.Quiet}))
			p.say("0d" + flags + "0000 00000000" + count + w0 + w0)
			require.ErrorIs(t, r.ep.Flush(context.Background(), h), want)
			info, err := r.ep.PeerInfo(h)
			require.NoError(t, err)
			require.Equal(t, flags == "00", errors.Is(info.Err, fabric.ErrPeerClosed))
		}
	}
}

func TestVersion1PeerStallsACancel(t *testing.T) {
	recv := func(room, size int) func(*rig, *rawPeer, fabric.Peer) {
		return func(r *rig, p *rawPeer, _ fabric.Peer) {
			check(r.ep.Recv(make([]byte, room), fabric.RecvOp{}))
			p.write(rawFrame(wire.KindAnnounce, 0, 0, 0, 0, 1, words(uint64(size))))
			fetch := wire.Parse(p.read())
			require.True(t, fetch.Kind() == wire.KindFetch && !fetch.Has(wire.Ack))
		}
	}
	for name, c := range map[string]struct {
		start func(*rig, *rawPeer, fabric.Peer)
		kinds []wire.Kind // of the frames that are still to be read
	}{
		"send":              {func(_ *rig, p *rawPeer, h fabric.Peer) { p.announced(h) }, []wire.Kind{wire.KindWithdraw}},
		"large receive":     {recv(1<<20+1, 1<<20+1), nil},
		"truncated receive": {recv(2, 4), nil},
		"write": {func(r *rig, _ *rawPeer, h fabric.Peer) {
			check(r.ep.Write(make([]byte, 4<<20), fabric.RMAOp{Peer: h, Region: fixedRegion}))
		}, []wire.Kind{wire.KindWrite, wire.KindWriteData}},
	} {
		t.Run(name, func(t *testing.T) {
			r, p, h := versionRig(t, 1)
			c.start(r, p, h)
			check(r.ep.Cancel(0))
			r.pass(shortTimeout - grace)
			require.Empty(t, r.take())
			var kinds []wire.Kind
			for sent := slices.Clone(p.w.flight); len(sent) >= wire.HeaderSize; {
				h := wire.Parse(sent)
				kinds, sent = append(kinds, h.Kind()), sent[min(len(sent), wire.HeaderSize+h.Length()):]
			}
			require.Equal(t, c.kinds, slices.Compact(kinds))
			r.pass(4 * grace)
			err := r.one().Err
			require.ErrorIs(t, err, fabric.ErrPeerLost)
			require.ErrorContains(t, err, "stalled for the peer timeout")
		})
	}
}

func TestVersion1PeerGetsNothingNew(t *testing.T) {
	r, p, h := versionRig(t, 1)

	check(r.ep.Read(make([]byte, 2), fabric.RMAOp{Peer: h, Region: fixedRegion, Offset: 8}))
	id := p.expect(fixedRead)
	r.giveUp(0)
	require.ErrorIs(t, r.one().Err, fabric.ErrCanceled)
	p.say("04 00 0000 02000000" + w0 + w0 + id + "6869")
	p.expect("")

	check(r.ep.Recv(nil, fabric.RecvOp{Tag: fixedTag}))
	p.say(announceFour + wTheirs + w4)
	p.expect(doneOK + wTheirs) // and no fetch of 0 bytes
	require.ErrorIs(t, r.one().Err, fabric.ErrTruncated)

	buf := make([]byte, 4)
	check(r.ep.Recv(buf, fabric.RecvOp{Tag: fixedTag}))
	p.say(announceFour + wTheirs + w4)
	id = p.expect("03 00 0000 00000000 ID" + w4 + wTheirs)
	r.giveUp(0)
	require.ErrorIs(t, r.one().Err, fabric.ErrCanceled)
	check(r.ep.Recv(buf, fabric.RecvOp{Tag: fixedTag}))
	p.say("04 00 0000 04000000" + w0 + w0 + id + "77656674")
	require.NoError(t, r.one().Err)
	require.Equal(t, "weft", string(buf))
	r.requireIdle()

	require.NoError(t, r.ep.Disconnect(h))
	p.expect("") // a goodbye would say that the endpoint has closed
}

func TestVersion1PeerMayNotSendWhatIsNew(t *testing.T) {
	for _, frame := range []string{abortIt, putItBack, "03 00 0000 00000000" + wTheirs + w0} {
		r, p, h := versionRig(t, 1)
		p.say(frame + p.announced(h))
		require.ErrorIs(t, r.one().Err, fabric.ErrProtocol)
	}
}
