package engine

import (
	"bytes"
	"runtime/metrics"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// A frameScript is a seed of FuzzFrames, with what it is meant to do.
type frameScript struct {
	frames    [][]byte
	completes []uint64 // the contexts that succeed
	newer     bool     // it needs version 2
	standIns  int      // that it has at once, if that matters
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
	announce := func(flags wire.Flags, tag, size uint64) []byte {
		return rawFrame(wire.KindAnnounce, flags, 0, tag, 0, 7, words(size))
	}
	keep := func(n uint64) []byte { return rawFrame(wire.KindFetch, wire.Ack, 0, 5, n, idOf+theSend) }
	abort := func(id uint64) []byte { return rawFrame(wire.KindAbort, 0, 0, 0, 0, id) }
	putBack := rawFrame(wire.KindPutBack, 0, 0, 5, 0, idOf+theSend)
	small, half := rawFrame(wire.KindEager, wire.Untagged, 0, 0, 0, 0, data[:8]), give(100, theLargeRecv)
	for _, s := range []frameScript{
		{frames: [][]byte{keep(200), putBack, keep(0), done(theSend)}, completes: []uint64{theSend}},
		{frames: [][]byte{act(theSend), keep(200), putBack, done(theSend)}, standIns: 1},
		{frames: [][]byte{keep(200), act(theSend), putBack, done(theSend)}, completes: []uint64{theSend}, standIns: 1},
		{frames: [][]byte{
			act(theRead), act(theWrite), act(theAtomic), act(theDeliveredSend),
			give(100, theRead), done(theWrite), give(8, theAtomic), done(theDeliveredSend),
		}, standIns: 4},
		{frames: [][]byte{announce(0, 2, 100), give(50, theLargeRecv), abort(7), rawFrame(wire.KindEager, 0, 0, 2, 0, 0)}, completes: []uint64{theLargeRecv}},
		{frames: [][]byte{announce(0, 2, 100), half[:50], act(theLargeRecv), act(recvAgain), half[50:]}, completes: []uint64{theNextRecv}, standIns: 1},
		{frames: [][]byte{announce(0, 2, 100), act(othersTagged), abort(7)}, standIns: 1},
		{frames: [][]byte{announce(0, 2, 1000), act(theLargeRecv), give(200, theLargeRecv), act(discardAll), done(theLargeRecv)}, standIns: 1},
		{frames: [][]byte{announce(wire.Untagged, 0, 88), small, give(88, theMulti)}, completes: []uint64{theMulti, theMulti}},
		{frames: [][]byte{announce(wire.Untagged, 0, 88), small, act(othersUntagged), give(88, theMulti)}, standIns: 1},
		{frames: [][]byte{rawFrame(wire.KindWrite, 0, 0, keyOf+1, 0, 2, words(8, 0)), rawFrame(wire.KindWriteData, 0, 0, 0, 0, 0, data[:4]), abort(2)}},
		{frames: [][]byte{putBack}, downFor: "not kept"},
		{frames: [][]byte{rawFrame(wire.KindGoodbye, wire.Staying, 0, 1<<63, 0, 0)}, downFor: "it ended the link"},
	} {
		s.newer = true
		scripts = append(scripts, s)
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
		for mode := range byte(16) {
			if script.newer && mode < 8 {
				continue
			}
			e := expose(t, mode%8, 1+mode/8)
			e.peer.read()
			standIns := 0
			for _, frame := range script.frames {
				require.False(t, e.peer.dropped(), "script %d, mode %d: the link ends before the last frame", i, mode)
				if kind := wire.Kind(frame[0]); kind == wire.KindFetch || kind == wire.KindData || kind == wire.KindDone || kind == wire.KindPutBack {
					require.NotNil(t, e.ep.ids.Find(wire.Parse(e.reveal(frame)).ID()), "script %d, mode %d: an id names nothing", i, mode)
				}
				e.play(frame)
				standIns = max(standIns, len(slices.Collect(e.ep.standIns.All())))
			}
			require.Equal(t, script.completes, e.succeeded, "script %d, mode %d", i, mode)
			require.Equal(t, script.standIns, standIns, "script %d, mode %d", i, mode)
			require.True(t, e.ep.standIns.Empty(), "script %d, mode %d", i, mode)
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
		f.Add(byte(i%8), script.newer, slices.Concat(script.frames...))
		f.Add(byte(8+i*5), true, slices.Concat(script.frames...)) // with closes, cancels and cuts
	}
	f.Fuzz(func(t *testing.T, mode byte, newer bool, data []byte) {
		version, half := byte(1), len(data)
		if newer {
			version = 2
		}
		if mode&(8|16) != 0 {
			half = len(data) / 2
		}
		e := expose(t, mode, version)
		allocated := heapAllocated()
		e.play(data[:half])
		if mode&8 != 0 {
			check(e.regions[mode>>6].Close())
		}
		for context := uint64(1); mode&16 != 0 && context <= uint64(len(e.ended)); context++ {
			_ = e.ep.Cancel(context) // it may have ended
		}
		e.pass(grace * time.Duration(mode>>7))
		e.play(data[half:])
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
		e.collect()
		for context, n := range e.ended {
			require.Equal(t, 1, n, "ends of op %d", context)
		}
		for i, allowed := range e.allowed {
			if !allowed && e.arena[i] != e.before[i] {
				t.Fatalf("byte %d has changed, which was not granted", i)
			}
		}
		require.Empty(t, e.ep.liveOperations())
		require.Zero(t, e.ep.putBackBytes|e.ep.hidden)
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
