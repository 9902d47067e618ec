package engine

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// This is protocol version 1, as docs/protocol.md gives it. Released programs speak
// it, so a change that breaks a test here needs a new version, not new bytes.

const (
	fixedHello = `5745465401012000
		d2d2d2d2d2d2d2d2d2d2d2d2d2d2d2d2
		d1d1d1d1d1d1d1d1d1d1d1d1d1d1d1d1`
	fixedChallenge = `5745465401025000
		a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2a2
		a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1a1
		a3a3a3a3a3a3a3a3a3a3a3a3a3a3a3a3
		117f578d5584016c8141d747187ff66d56c44f7b81c39ef50ed50142b47fc165`
	fixedProof = `5745465401037100
		01000000000000000010000003000000
		00
		20cba14ff77bfa843a1cb69001e7f35b
		f355ce3158fbf8a754c4f49f67e0851b
		2c35cce7913be965e4b1f4162ea0fcb559c0ffb3860c375d4a2ee1abe6a35679
		fc3bd021be22a864aa0246084d516a41e37c4f9e23eb87a4704ef40443acb81d`
	fixedVerdict = `5745465401041100
		01000000000000000008000005000000
		00`
)

func fixedRig(t *testing.T, ec fabric.EndpointConfig, fill byte) *rig {
	r := newRig(t, newSimNet(1), fabric.DomainConfig{}, ec)
	r.ep.identity.Instance, r.ep.identity.Realm = handshake.Instance(bytes.Repeat([]byte{fill + 1}, 16)), [16]byte(bytes.Repeat([]byte{fill + 3}, 16))
	r.ep.identity.Newest = handshake.Version1
	r.ep.dom.world.random = func(b []byte) { copy(b, bytes.Repeat([]byte{fill + 2}, len(b))) }
	return r
}

func (r *rig) insertKeyed(hostPort, key string) fabric.Peer {
	name, err := fabric.ParseName(hostPort)
	check(err)
	return r.insert(name.WithKey(key))
}

// expect reads exactly these bytes. ID stands for a word that the endpoint chooses,
// which it returns.
func (p *rawPeer) expect(want string) (id string) {
	t, got := p.rig.t, hex.EncodeToString(p.read())
	t.Helper()
	want = strings.Join(strings.Fields(want), "")
	if at := strings.Index(want, "ID"); at >= 0 && at+16 <= len(got) {
		id = got[at : at+16]
	}
	require.Equal(t, strings.ReplaceAll(want, "ID", id), got)
	return id
}

func (p *rawPeer) say(text string) { p.write(unhex(text)) }

func TestVersion1Handshake(t *testing.T) {
	t.Run("dialer", func(t *testing.T) {
		r := fixedRig(t, fabric.EndpointConfig{Listen: "192.0.2.2:7", Key: "dialer", Window: 4096, Depth: 3}, 0xd0)
		require.NoError(t, r.ep.Recv(nil, fabric.RecvOp{From: r.insertKeyed("192.0.2.1:7", "acceptor")}))
		p := r.answer()
		p.expect(fixedHello)
		p.say(fixedChallenge)
		p.expect(fixedProof)
		p.say(fixedVerdict)
		l := p.w.peer.conn.link
		require.Equal(t, credit.Amounts{2048, 5}, l.granted)
	})
	t.Run("acceptor", func(t *testing.T) {
		r := fixedRig(t, fabric.EndpointConfig{Listen: "192.0.2.1:7", Key: "acceptor", Window: 2048, Depth: 5}, 0xa0)
		h, p := r.insertKeyed("192.0.2.2:7", "dialer"), r.dialIn()
		p.say(fixedHello)
		p.expect(fixedChallenge)
		p.say(fixedProof)
		p.expect(fixedVerdict)
		require.Equal(t, h, p.sender())
	})
}

func TestVersion1Numbers(t *testing.T) {
	require.Equal(t, []handshake.Verdict{0, 1, 2, 3, 4, 5, 6},
		[]handshake.Verdict{handshake.VerdictWelcome, handshake.VerdictCrossed, handshake.VerdictSlow, handshake.VerdictSecret, handshake.VerdictVersion, handshake.VerdictClosing, handshake.VerdictBusy})
	require.Equal(t, []error{nil, fabric.ErrCanceled, statusErrors[wire.Dropped], fabric.ErrBadKey, fabric.ErrOutOfRange, fabric.ErrNoRight, fabric.ErrMisaligned},
		statusErrors[:])
	require.Equal(t, []fabric.AtomicKind{1, 2, 3, 4, 5, 6, 7, 8}, []fabric.AtomicKind{
		fabric.AtomicAdd, fabric.AtomicMin, fabric.AtomicMax, fabric.AtomicAnd, fabric.AtomicOr, fabric.AtomicXor, fabric.AtomicSwap, fabric.AtomicCompareSwap,
	})
	require.Equal(t, []fabric.DataType{1, 2, 3, 4, 5, 6},
		[]fabric.DataType{fabric.Int32, fabric.Uint32, fabric.Float32, fabric.Int64, fabric.Uint64, fabric.Float64})
	require.Equal(t, []int{448, 448, 512, 1408, 2432}, []int{credit.Cost(0), credit.Cost(64), credit.Cost(65), credit.Cost(1024), credit.Cost(1025)})
}

// Words of the frames below.
const (
	w0, w1, w2, w4, w8 = "0000000000000000", "0100000000000000", "0200000000000000", "0400000000000000", "0800000000000000"

	wTag, wData, wKey, wTheirs = "0807060504030201", "1817161514131211", "a2a2a2a2a2a2a2a2", "3837363534333231"

	fixedTag, fixedData, fixedKey = 0x0102030405060708, 0x1112131415161718, 0xa2a2a2a2a2a2a2a2
)

func framesRig(t *testing.T, dc fabric.DomainConfig) (*rig, *rawPeer, fabric.Peer) {
	r := newRig(t, newSimNet(1), dc, fabric.EndpointConfig{EagerLimit: 2, Window: 2048, Depth: 4})
	r.ep.dom.world.random = func(b []byte) { copy(b, bytes.Repeat([]byte{0xa2}, len(b))) }
	p, h := r.admit(1)
	return r, p, h
}

func TestVersion1Sender(t *testing.T) {
	r, p, h := framesRig(t, fabric.DomainConfig{})
	ch, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: 0x102, Handler: func(c fabric.Completion) { r.done = append(r.done, c) }})
	require.NoError(t, err)
	send := func(text string, tag uint64, flags fabric.Flags) {
		require.NoError(t, ch.Send([]byte(text), fabric.SendOp{To: h, Tag: tag, Data: fixedData, Flags: flags}))
	}

	send("hi", fixedTag, 0)
	p.expect("01 00 0201 02000000" + wTag + wData + w0 + "6869")
	require.NoError(t, r.one().Err)

	send("hi", 0, fabric.Untagged|fabric.Delivered)
	id := p.expect("01 03 0201 02000000" + w0 + wData + "ID 6869")
	p.say("05 00 0000 00000000" + w0 + w0 + id)
	require.NoError(t, r.one().Err)

	send("weft", fixedTag, fabric.Delivered)
	id = p.expect("02 00 0201 08000000" + wTag + wData + "ID" + w4)
	p.say("03 00 0000 00000000" + wTheirs + w2 + id)
	p.expect("04 02 0000 02000000" + w0 + w0 + wTheirs + "7765")
	p.say("05 00 0000 00000000" + w0 + w0 + id)
	require.NoError(t, r.one().Err)

	send("weft", fixedTag, 0)
	id = p.expect("02 00 0201 08000000" + wTag + wData + "ID" + w4)
	require.NoError(t, ch.Cancel(0))
	p.expect("06 00 0201 00000000" + wTag + w0 + id)
	p.say("05 00 0000 00000000" + w1 + w0 + id)
	require.ErrorIs(t, r.one().Err, fabric.ErrCanceled)

	p.say("07 04 0201 00000000 8003000000000000" + w2 + w0)
	f := p.w.peer.conn.link.flow(0x102)
	require.Equal(t, credit.Amounts{1 << 16, 8}, f.credit.InHand)
	require.True(t, f.credit.PeerFull)
}

func TestVersion1Receiver(t *testing.T) {
	r, p, h := framesRig(t, fabric.DomainConfig{UnexpectedBytes: 1})
	buf := make([]byte, 4)
	recv := func() { require.NoError(t, r.ep.Recv(buf, fabric.RecvOp{Tag: fixedTag})) }
	received := func(text string) {
		t.Helper()
		require.Equal(t, fabric.Completion{Op: fabric.OpRecv, Peer: h, Tag: fixedTag, Data: fixedData, Len: len(text), Size: len(text)}, r.one())
		require.Equal(t, text, string(buf[:len(text)]))
	}

	recv()
	p.say("01 02 0000 02000000" + wTag + wData + wTheirs + "6869")
	received("hi")
	p.expect("05 00 0000 00000000" + w0 + w0 + wTheirs)
	require.NoError(t, r.ep.Send(nil, fabric.SendOp{To: h, Flags: fabric.Quiet}))
	p.expect("01 00 0000 00000000" + w0 + w0 + "c001000000000000") // the credit rides along

	p.say("01 00 0000 02000000" + wTag + wData + w0 + "6f6b")
	p.expect("07 04 0000 00000000" + w0 + w0 + w0)
	recv()
	received("ok")
	p.expect("07 00 0000 00000000 c001000000000000" + w0 + w0)

	recv()
	p.say("02 00 0000 08000000" + wTag + wData + wTheirs + w4)
	id := p.expect("03 00 0000 00000000 ID" + w4 + wTheirs)
	p.say("04 00 0000 01000000" + w0 + w0 + id + "77  04 00 0000 03000000" + w0 + w0 + id + "656674")
	received("weft")

	p.say("02 01 0000 08000000" + w0 + wData + wTheirs + w4)
	p.expect("07 00 0000 00000000" + w0 + w2 + w0)
	p.say("06 01 0000 00000000" + w0 + w0 + wTheirs)
	p.expect("05 00 0000 00000000" + w1 + w0 + wTheirs)

	require.NoError(t, r.ep.Recv(nil, fabric.RecvOp{From: h}))
	p.say("0d 00 0000 00000000" + w0 + w0 + w0)
	require.ErrorIs(t, r.one().Err, fabric.ErrPeerClosed)
}

const (
	fixedRead   = "08 00 0000 10000000" + wKey + w8 + "ID" + w2 + w0
	fixedWrite  = "09 08 0000 10000000" + wKey + w8 + "ID" + w2 + wData + "0a 00 0000 02000000" + w0 + w0 + w0 + "6869"
	fixedAtomic = "0b 10 0000 10000000" + wKey + w8 + "ID 0802000000000000 01020304 68690000"
	fixedTouch  = "0c 08 0000 10000000" + wKey + w8 + "ID" + w2 + wData
)

// A deviceThatSucceeds stands for one that reaches the peer's memory by itself.
type deviceThatSucceeds struct{}

func (deviceThatSucceeds) Start(t *Transfer) { t.Done() }

func TestVersion1Initiator(t *testing.T) {
	r, p, h := framesRig(t, fabric.DomainConfig{})
	region := fabric.HandleParts{Key: fixedKey, Len: 16, Access: fabric.RemoteWrite}
	buf := make([]byte, 4)

	require.NoError(t, r.ep.Read(buf[:2], fabric.RMAOp{Peer: h, Region: region.Handle(), Offset: 8}))
	id := p.expect(fixedRead)
	p.say("04 00 0000 02000000" + w0 + w0 + id + "6869")
	require.NoError(t, r.one().Err)
	require.Equal(t, "hi", string(buf[:2]))

	write := fabric.RMAOp{Peer: h, Region: region.Handle(), Offset: 8, Flags: fabric.WithData, Data: fixedData}
	require.NoError(t, r.ep.Write(buf[:2], write))
	p.say("05 00 0000 00000000" + w4 + w0 + p.expect(fixedWrite))
	require.ErrorIs(t, r.one().Err, fabric.ErrOutOfRange)

	require.NoError(t, r.ep.Atomic([]byte{1, 2, 3, 4}, fabric.AtomicOp{
		Peer: h, Region: region.Handle(), Offset: 8, Kind: fabric.AtomicCompareSwap, Type: fabric.Uint32, Compare: buf, Result: buf,
	}))
	p.say("04 00 0000 04000000" + w0 + w0 + p.expect(fixedAtomic) + "77656674")
	require.NoError(t, r.one().Err)
	require.Equal(t, "weft", string(buf))

	p.w.peer.conn.link.via.mover, region.Device = deviceThatSucceeds{}, "key"
	write.Region = region.Handle()
	require.NoError(t, r.ep.Write(buf[:2], write))
	p.say("05 00 0000 00000000" + w0 + w0 + p.expect(fixedTouch))
	require.NoError(t, r.one().Err)
}

func TestVersion1Target(t *testing.T) {
	r, p, h := framesRig(t, fabric.DomainConfig{})
	memory := fabric.Bytes(make([]uint64, 2))
	_, err := r.ep.Register(memory, fabric.RegionConfig{Access: fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteAtomic})
	require.NoError(t, err)
	ask := func(frame string) { p.say(strings.Replace(frame, "ID", wTheirs, 1)) }

	for _, frame := range []string{fixedWrite, fixedTouch} {
		ask(frame)
		p.expect("05 00 0000 00000000" + w0 + w0 + wTheirs)
		require.Equal(t, fabric.Completion{Op: fabric.OpRemoteWrite, Peer: h, Data: fixedData, Len: 2, Size: 2, Offset: 8}, r.one())
	}
	ask(fixedRead)
	p.expect("04 00 0000 02000000" + w0 + w0 + wTheirs + "6869")
	ask(fixedAtomic)
	p.expect("04 00 0000 04000000" + w0 + w0 + wTheirs + "68690000")
	require.Equal(t, []byte{1, 2, 3, 4}, memory[8:12])
}

func TestVersion1Goodbye(t *testing.T) {
	r, p, _ := framesRig(t, fabric.DomainConfig{})
	r.port.pause = func() { p.w.step(true); r.net.now += lastLook }
	require.NoError(t, r.ep.Close())
	p.expect("0d 00 0000 00000000" + w0 + w0 + w0)
}

// The flags below came after the first release, which ignores them.

func TestWithDataFlag(t *testing.T) {
	r, p, h := framesRig(t, fabric.DomainConfig{})
	op := fabric.SendOp{To: h, Tag: fixedTag, Data: fixedData, Flags: fabric.WithData | fabric.Quiet}
	require.NoError(t, r.ep.Send([]byte("hi"), op))
	p.expect("01 08 0000 02000000" + wTag + wData + w0 + "6869")
	require.NoError(t, r.ep.Send([]byte("weft"), op))
	p.expect("02 08 0000 08000000" + wTag + wData + "ID" + w4)

	for flags, want := range map[string]bool{"00": false, "08": true} {
		p.say("01" + flags + "0000 00000000" + wTag + wData + w0)
		require.NoError(t, r.ep.Recv(nil, fabric.RecvOp{Tag: fixedTag}))
		require.Equal(t, want, r.one().HasData)

		p.read()
		require.NoError(t, r.ep.Recv(make([]byte, 4), fabric.RecvOp{Tag: fixedTag}))
		p.say("02" + flags + "0000 08000000" + wTag + wData + wTheirs + w4)
		fetch := p.read()
		p.say("04 00 0000 04000000" + w0 + w0 + hex.EncodeToString(fetch[8:16]) + "77656674")
		require.Equal(t, want, r.one().HasData)
	}
}

func TestAwaitedFlags(t *testing.T) {
	const size, wSize = 0x5000, "0050000000000000"
	net := newSimNet(1)
	net.traits.AwaitedLimit = size
	r := plainRig(t, net)
	p, h := r.admit(1)
	payload := hex.EncodeToString(noise[:size])

	require.NoError(t, r.ep.Recv(make([]byte, size), fabric.RecvOp{Tag: fixedTag}))
	p.say("02 00 0000 08000000" + wTag + w0 + wTheirs + wSize)
	id := p.expect("03 20 0000 00000000 ID" + wSize + wTheirs)
	p.say("04 00 0000 00500000" + w0 + w0 + id + payload)
	require.NoError(t, r.one().Err)
	p.say("01 00 0000 00500000" + wTag + w0 + w0 + payload)
	p.expect("07 40 0000 00000000" + w0 + w0 + w0)

	send := func() {
		require.NoError(t, r.ep.Send(noise[:size], fabric.SendOp{To: h, Tag: fixedTag, Flags: fabric.Quiet}))
	}
	const announcement = "02 00 0000 08000000" + wTag + w0 + "ID" + wSize
	for range 8 {
		send()
		p.say("03 20 0000 00000000" + wTheirs + wSize + p.expect(announcement))
		p.expect("04 00 0000 00500000" + w0 + w0 + wTheirs + payload)
		p.say("07 00 0000 00000000" + w0 + w1 + w0)
	}
	send()
	p.expect("01 00 0000 00500000" + wTag + w0 + "ID" + payload)
	p.say("07 00 0000 00000000 8081000000000000" + w0 + w0) // its credit, so that the next lacks none
	p.say("07 40 0000 00000000" + w0 + w0 + w0)
	send()
	p.expect(announcement)
}
