package engine

import (
	"bytes"
	"runtime/metrics"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// An exposed endpoint has one op in each state that a frame can name, and regions,
// all cut from one arena with gaps between them.
type exposed struct {
	*rig
	peer    *rawPeer
	arena   []byte
	allowed []bool // the bytes that the peer may change
	used    int
	ended   map[uint64]int // by context
	keys    []uint64
	regions []fabric.Region
}

// The contexts of an exposed endpoint's operations, in the order of posting.
const (
	theSend = iota + 1
	theRead
	theRecv
	othersSend
	othersRead
	othersRecv
	theDeliveredSend
	theWrite
	theAtomic
	theLargeRecv
	theMulti
)

// Keys and ids cannot be guessed, so the fuzzer is handed them. In its input, a word
// keyOf+k is the key of region k, and idOf+c is the id of the operation with context c.
const (
	idOf  = 0xe0
	keyOf = 0xf0
)

// reveal puts in the keys and ids. It makes one pass, since a key may end in such a word.
func (e *exposed) reveal(data []byte) []byte {
	pairs := []string{string([]byte{private}), "\x00"} // so that no echo passes for a leak
	replace := func(word, by uint64) { pairs = append(pairs, string(words(word)), string(words(by))) }
	for k, key := range e.keys {
		replace(keyOf+uint64(k), key)
	}
	for _, o := range e.ep.liveOperations() {
		if o.id != 0 {
			replace(idOf+o.context, o.id)
		}
	}
	// A receive has none until it fetches, and then gets the next.
	given := uint64(e.ep.ids.Len())
	replace(idOf+theLargeRecv, (given+1)<<32|given)
	return []byte(strings.NewReplacer(pairs...).Replace(string(data)))
}

// private fills all that the peer may not read.
const private = 0xee

func (e *exposed) buffer(size int, readable, writable bool) []byte {
	start := e.used + 64
	e.used = (start + size + 7) &^ 7
	b := e.arena[start : start+size] // with spare capacity, as a caller's may have
	for i := range b {
		if e.allowed[start+i] = writable; readable {
			b[i] = 0
		}
	}
	return b
}

func (e *exposed) context() uint64 {
	context := uint64(len(e.ended) + 1)
	e.ended[context] = 0
	return context
}

func expose(t *testing.T, mode byte) *exposed {
	net := newSimNet(uint64(mode))
	net.direct, net.traits.Coalesce, net.framer = mode&1 != 0, mode&2 != 0, mode%3 == 0
	dc, ec := fabric.DomainConfig{}, fabric.EndpointConfig{EagerLimit: 64}
	if mode&4 != 0 {
		dc.UnexpectedBytes, ec.Window, ec.Depth, ec.Announcements = 1, 1, 2, 1
	}
	e := &exposed{rig: newRig(t, net, dc, ec), arena: bytes.Clone(blank[:8192]), allowed: make([]bool, 8192), ended: map[uint64]int{}}
	var h fabric.Peer
	e.peer, h = e.admit(1)
	_, other := e.admit(2)
	ep := e.ep
	for _, rights := range []fabric.Access{fabric.RemoteRead, fabric.RemoteWrite, fabric.RemoteAtomic, fabric.RemoteRead | fabric.RemoteWrite} {
		r, err := ep.Register(e.buffer(128, rights&^fabric.RemoteWrite != 0, rights&^fabric.RemoteRead != 0), fabric.RegionConfig{Access: rights})
		check(err)
		e.regions = append(e.regions, r)
		e.keys = append(e.keys, r.Handle().Parts().Key)
	}
	theirs := fabric.HandleParts{Key: 1, Len: 1 << 20}.Handle()
	for _, to := range []fabric.Peer{h, other} {
		ours := to == h // the other peer's ops are not this one's to touch
		check(ep.Send(e.buffer(200, ours, false), fabric.SendOp{To: to, Context: e.context()}))
		check(ep.Read(e.buffer(100, false, ours), fabric.RMAOp{Peer: to, Region: theirs, Context: e.context()}))
		check(ep.Recv(e.buffer(30, false, ours), fabric.RecvOp{From: to, Tag: 1, Context: e.context(), Rest: [][]byte{e.buffer(30, false, ours)}}))
	}
	check(ep.Send(nil, fabric.SendOp{To: h, Flags: fabric.Delivered, Context: e.context()}))
	check(ep.Write(e.buffer(50, true, false), fabric.RMAOp{Peer: h, Region: theirs, Context: e.context()}))
	check(ep.Atomic(make([]byte, 8), fabric.AtomicOp{
		Peer: h, Region: theirs, Kind: fabric.AtomicAdd, Type: fabric.Int64, Result: e.buffer(8, false, true), Context: e.context(),
	}))
	check(ep.Recv(e.buffer(300, false, true), fabric.RecvOp{Tag: 2, Context: e.context()}))
	check(ep.Recv(e.buffer(100, false, true), fabric.RecvOp{Flags: fabric.Untagged | fabric.Multi, Context: e.context()}))
	e.run()
	return e
}

// A frameScript is a seed of FuzzFrames, with what it is meant to do.
type frameScript struct {
	frames    [][]byte
	completes []uint64 // the contexts that succeed
	downFor   string   // why the link ends, if it does
}

func frameScripts() []frameScript {
	data := make([]byte, 200)
	fetch := func(n, context uint64) []byte { return rawFrame(wire.KindFetch, 0, 0, 5, n, idOf+context) }
	give := func(n, context uint64) []byte {
		return rawFrame(wire.KindData, wire.Ack, 0, 0, 0, idOf+context, data[:n])
	}
	done := func(context uint64) []byte { return rawFrame(wire.KindDone, 0, 0, 0, 0, idOf+context) }
	scripts := []frameScript{
		{
			frames:    [][]byte{rawFrame(wire.KindEager, 0, 0, 1, 0, 0, data[:50]), rawFrame(wire.KindEager, wire.Ack|wire.Untagged, 0, 0, 0, 9, data[:20])},
			completes: []uint64{theRecv, theMulti},
		},
		{frames: [][]byte{rawFrame(wire.KindEager, 0, 0, 1, 0, 0, data[:100])}}, // which is truncated
		{frames: [][]byte{rawFrame(wire.KindAnnounce, 0, 0, 2, 0, 7, words(100)), give(100, theLargeRecv)}, completes: []uint64{theLargeRecv}},
		{frames: [][]byte{rawFrame(wire.KindAnnounce, 0, 3, 2, 0, 7, words(1<<62, 1)), rawFrame(wire.KindWithdraw, 0, 3, 2, 0, 7)}},
		{frames: [][]byte{rawFrame(wire.KindAnnounce, wire.Untagged, 0, 0, 0, 7, words(1<<40, 1)), rawFrame(wire.KindGoodbye, 0, 0, 0, 0, 0)}, downFor: fabric.ErrPeerClosed.Error()},
		{frames: [][]byte{fetch(200, theSend), give(100, theRead), done(theDeliveredSend)}, completes: []uint64{theSend, theRead, theDeliveredSend}},
		{frames: [][]byte{done(theWrite), give(8, theAtomic)}, completes: []uint64{theWrite, theAtomic}},
		{frames: [][]byte{fetch(201, theSend)}, downFor: "not announced"},
		{frames: [][]byte{fetch(200, othersSend)}, downFor: "not announced"},
		{frames: [][]byte{give(101, theRead)}, downFor: "not asked for"},
		{frames: [][]byte{give(100, othersRead)}, downFor: "not asked for"},
		{frames: [][]byte{rawFrame(wire.KindCredit, wire.Full, 0, 0, 1, 0), rawFrame(wire.KindCredit, 0, 0, 1<<63, 0, 0)}, downFor: "more credit"},
	}
	for key := uint64(keyOf); key < keyOf+4; key++ {
		for _, offset := range []uint64{0, 4, 121, 1<<64 - 4} {
			scripts = append(scripts, frameScript{frames: [][]byte{
				rawFrame(wire.KindRead, 0, 0, key, offset, 1, words(8, 0)),
				rawFrame(wire.KindWrite, wire.WithData, 0, key, offset, 2, words(8, 5)), rawFrame(wire.KindWriteData, 0, 0, 0, 0, 0, data[:8]),
			}}, frameScript{frames: [][]byte{
				rawFrame(wire.KindAtomic, wire.Fetching, 0, key, offset, 3, words(uint64(fabric.AtomicAdd)|uint64(fabric.Int64)<<8, 1)),
				rawFrame(wire.KindTouch, wire.WithData, 1, key, offset, 4, words(8, 5)),
			}})
		}
	}
	return scripts
}

// A seed that names nothing would be refused at once, and leave the fuzzer at the door.
func TestFrameScriptsReachTheirOperations(t *testing.T) {
	for i, script := range frameScripts() {
		for mode := range byte(8) {
			e := expose(t, mode)
			e.peer.read()
			stream := e.reveal(slices.Concat(script.frames...))
			for _, frame := range script.frames {
				require.False(t, e.peer.dropped(), "script %d, mode %d: the link ends before the last frame", i, mode)
				if h := wire.Parse(stream); h.Kind() == wire.KindFetch || h.Kind() == wire.KindData || h.Kind() == wire.KindDone {
					require.NotNil(t, e.ep.ids.Find(h.ID()), "script %d, mode %d: an id names nothing", i, mode)
				}
				e.peer.write(stream[:len(frame)])
				stream = stream[len(frame):]
			}
			var completes []uint64
			for _, c := range e.take() {
				if c.Err == nil && c.Op != fabric.OpRemoteWrite && c.Op != fabric.OpRelease {
					completes = append(completes, c.Context)
				}
			}
			require.Equal(t, script.completes, completes, "script %d, mode %d", i, mode)
			if script.downFor != "" {
				require.True(t, e.peer.dropped(), "script %d, mode %d", i, mode)
				require.Contains(t, e.log.String(), script.downFor, "script %d, mode %d", i, mode)
				continue
			}
			require.False(t, e.peer.dropped(), "script %d, mode %d: %s", i, mode, &e.log)
			for answers := e.peer.read(); len(answers) > 0; {
				h := wire.Parse(answers)
				status, _ := h.Status()
				require.False(t, h.Kind() == wire.KindDone && status == wire.BadKey, "script %d, mode %d: a key names nothing", i, mode)
				answers = answers[wire.HeaderSize+h.Length():]
			}
		}
	}
}

// FuzzFrames has an admitted peer send arbitrary bytes. The medium splits bytes by
// their length, so few inputs shrink: fuzz with -fuzzminimizetime 1x.
func FuzzFrames(f *testing.F) {
	for i, script := range frameScripts() {
		f.Add(byte(i%8), slices.Concat(script.frames...))
		f.Add(byte(8+i*5), slices.Concat(script.frames...)) // with closes, cancels and cuts
	}
	f.Fuzz(func(t *testing.T, mode byte, data []byte) {
		e := expose(t, mode)
		before := bytes.Clone(e.arena)
		data = e.reveal(data)
		allocated := heapAllocated()
		e.peer.write(data[:len(data)/2])
		if mode&8 != 0 {
			check(e.regions[mode>>6].Close())
		}
		for context := uint64(1); mode&16 != 0 && context <= uint64(len(e.ended)); context++ {
			_ = e.ep.Cancel(context) // it may have ended
		}
		e.peer.write(data[len(data)/2:])
		runAll(e.rig)
		require.Less(t, heapAllocated()-allocated, uint64(4<<20+200*len(data)))
		e.ep.auditMemory()
		require.False(t, bytes.Contains(e.peer.read(), blank[:4]), "the peer read what it was not granted")
		require.Positive(t, e.ep.Stats().Links, "the other peer was disturbed")

		if mode&32 != 0 {
			e.peer.w.cut()
			runAll(e.rig)
		}
		e.close()
		for _, c := range e.take() {
			if c.Op != fabric.OpRemoteWrite && (c.Context != theMulti || c.Op == fabric.OpRelease) {
				e.ended[c.Context]++
			}
		}
		for context, n := range e.ended {
			require.Equal(t, 1, n, "ends of op %d", context)
		}
		for i, allowed := range e.allowed {
			if !allowed && e.arena[i] != before[i] {
				t.Fatalf("byte %d has changed, which was not granted", i)
			}
		}
		require.Empty(t, e.ep.liveOperations())
	})
}

func heapAllocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// A peer that asks without end, and reads nothing, loses its link before it has
// cost more than the limits allow.
func TestGreedyPeerIsBounded(t *testing.T) {
	add := append(words(uint64(fabric.AtomicAdd)|uint64(fabric.Int64)<<8), make([]byte, wire.MaxAtomic)...)
	for name, ask := range map[string]func(key uint64) []byte{
		"reads":         func(key uint64) []byte { return rawFrame(wire.KindRead, 0, 0, key, 0, 1, words(1<<20, 0)) },
		"small reads":   func(key uint64) []byte { return rawFrame(wire.KindRead, 0, 0, key, 0, 1, words(copyLimit, 0)) },
		"refused reads": func(uint64) []byte { return rawFrame(wire.KindRead, 0, 0, 0, 0, 1, words(1, 0)) },
		"atomics":       func(key uint64) []byte { return rawFrame(wire.KindAtomic, wire.Fetching, 0, key, 0, 1, add) },
		"notices":       func(key uint64) []byte { return rawFrame(wire.KindWrite, wire.WithData, 9, key, 0, 1, words(0, 0)) },
		"messages":      func(uint64) []byte { return rawFrame(wire.KindEager, wire.Ack, 0, 0, 0, 1, make([]byte, 100)) },
		"announcements": func(uint64) []byte { return rawFrame(wire.KindAnnounce, 0, 0, 0, 0, 1, words(1<<60)) },
		"withdrawals": func(uint64) []byte {
			return append(rawFrame(wire.KindAnnounce, 0, 0, 0, 0, 1, words(1<<60)), rawFrame(wire.KindWithdraw, 0, 0, 0, 0, 1)...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, newSimNet(1), fabric.DomainConfig{UnexpectedBytes: 1 << 20}, fabric.EndpointConfig{Announcements: 1000, Depth: 32})
			region, err := r.ep.Register(make([]byte, 1<<20), fabric.RegionConfig{Access: fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteAtomic})
			require.NoError(t, err)
			p, h := r.admit(1)
			frame := ask(region.Handle().Parts().Key)
			scratch, allocated := bytes.Clone(frame), heapAllocated()
			for i := 0; i < 100_000 && !p.dropped(); i++ {
				copy(scratch, frame)
				p.w.peer.arrived = scratch
				r.run()
			}
			require.Less(t, heapAllocated()-allocated, uint64(4<<20))
			info, err := r.ep.PeerInfo(h)
			require.NoError(t, err)
			require.ErrorIs(t, info.Err, fabric.ErrProtocol)
			r.ep.auditMemory()
		})
	}
}

// A region's memory is the caller's again when Close returns, also with a read
// of it half sent: that read has the old bytes, or fails.
func TestRegionClosesUnderRead(t *testing.T) {
	for batch, want := range map[int]error{0: nil, 5000: fabric.ErrBadKey} {
		net := newSimNet(1)
		net.pipe, net.traits.Batch = 1000, batch
		target, reader := plainRig(t, net), plainRig(t, net)
		memory, got := bytes.Clone(noise[:20000]), make([]byte, 20000)
		r, err := target.ep.Register(memory, fabric.RegionConfig{Access: fabric.RemoteRead})
		require.NoError(t, err)
		require.NoError(t, reader.ep.Read(got, fabric.RMAOp{Peer: reader.insert(target.ep.Name()), Region: r.Handle()}))
		for !r.(*region).mem.Pinned() {
			runRound(target, reader)
		}
		require.NoError(t, r.Close())
		copy(memory, blank)
		runAll(target, reader)
		require.ErrorIs(t, reader.one().Err, want)
		require.False(t, bytes.Contains(got, blank[:8]), "bytes were read after Close")
	}
}

// Each new link has a fresh window, which must not add up without end.
func TestComingAndGoingIsBounded(t *testing.T) {
	r := newRig(t, newSimNet(1), fabric.DomainConfig{UnexpectedBytes: 1}, fabric.EndpointConfig{Window: 1})
	for range 2000 {
		p := r.dialIn()
		if verdict := p.prove(r.ep.identity.Secret, persona{}); verdict != 0 {
			require.EqualValues(t, handshake.VerdictBusy, verdict)
			require.LessOrEqual(t, r.ep.Stats().QueuedBytes, 1025*minWindow)
			return
		}
		p.write(bytes.Repeat(rawFrame(wire.KindEager, 0, 0, 0, 0, 0, make([]byte, 128)), 2), rawFrame(wire.KindGoodbye, 0, 0, 0, 0, 0))
	}
	t.Fatal("every dialer was admitted")
}

// A frame that a transport keeps apart is still a part of the stream. Inside another
// frame, it is only more of that one's bytes.
func TestReceiveFrameInsideAnotherFrame(t *testing.T) {
	const outerTag, innerTag = 1, 2
	inner := rawFrame(wire.KindEager, 0, 0, innerTag, 3, 0, []byte("inner"))
	for _, before := range []int{0, 1, 40} {
		net := newSimNet(1)
		r := plainRig(t, net)
		p, _ := r.admit(1)
		payload := slices.Concat(noise[:before], inner, noise[:7])
		outer, in := rawFrame(wire.KindEager, 0, 0, outerTag, 0, 0, payload), make([]byte, len(payload))
		require.NoError(t, r.ep.Recv(in, fabric.RecvOp{Tag: outerTag}))
		require.NoError(t, r.ep.Recv(make([]byte, 5), fabric.RecvOp{Tag: innerTag}))
		handOver := func() {
			r.port.pause = func() {
				r.port.pause = nil
				p.w.peer.receiveFrame(inner)
			}
			r.run()
		}

		p.write(outer[:wire.HeaderSize+before])
		handOver()
		require.Empty(t, r.take())
		p.write(noise[:7])
		require.EqualValues(t, outerTag, r.one().Tag)
		require.Equal(t, payload, in)

		handOver()
		require.EqualValues(t, innerTag, r.one().Tag)
	}
}
