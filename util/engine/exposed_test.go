package engine

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// An exposed endpoint has one op in each state that a frame can name, and regions,
// all cut from one arena with gaps between them.
type exposed struct {
	*rig
	peer, other *rawPeer
	arena       []byte
	allowed     []bool // the bytes that the peer may change
	used        int
	othersSent  int
	ended       map[uint64]int    // by context
	ids         map[uint64]uint64 // likewise; a stand-in may have them now
	lent        map[uint64][]span // likewise
	unowned     []span
	before      []byte // the arena, where the peer may not change it
	succeeded   []uint64
	keys        []uint64
	regions     []fabric.Region
}

type span struct{ start, end int }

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
	theNextRecv // see recvAgain
)

// Keys and ids cannot be guessed, so the fuzzer is handed them. In its input, a word
// keyOf+k is the key of region k, and idOf+c is the id of the operation with context c.
const (
	idOf  = 0xd0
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
		if o.id != 0 && o.state != opStandIn {
			e.ids[o.context] = o.id
		}
	}
	for context, id := range e.ids {
		replace(idOf+context, id)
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
	e.unowned = append(e.unowned, span{start, start + size})
	for i := range b {
		if e.allowed[start+i] = writable; readable {
			b[i] = 0
		}
	}
	return b
}

func (e *exposed) context() uint64 {
	context := uint64(len(e.ended) + 1)
	e.ended[context], e.lent[context], e.unowned = 0, e.unowned, nil
	return context
}

// collect counts completions, and takes the buffers of those operations back.
func (e *exposed) collect() {
	for _, c := range e.take() {
		if c.Op == fabric.OpRemoteWrite {
			continue
		}
		if c.Err == nil && c.Op != fabric.OpRelease {
			e.succeeded = append(e.succeeded, c.Context)
		}
		if c.Context == theMulti && c.Op != fabric.OpRelease {
			continue
		}
		e.ended[c.Context]++
		for _, s := range e.lent[c.Context] {
			for i := s.start; i < s.end; i++ {
				require.True(e.t, e.allowed[i] || e.arena[i] == e.before[i], "byte %d has changed, which was not granted", i)
				e.arena[i], e.before[i], e.allowed[i] = private, private, false
			}
		}
	}
}

// In the input, cue and one more byte stand for something that the endpoint's program, or
// the other peer, does between the peer's bytes. A context there means that it is cancelled.
const (
	cue     = "\xfd\xfe\xfd"
	maxCues = 8

	othersTagged   = 16 // comes for theLargeRecv, and waits for long
	othersUntagged = 17 // likewise, for theMulti
	recvAgain      = 18 // as theLargeRecv
	discardAll     = 19
	actions        = 20
)

func act(action byte) []byte { return append([]byte(cue), action) }

// play has the peer send data, and takes its cues.
func (e *exposed) play(data []byte) {
	for i, part := range bytes.SplitN(data, []byte(cue), maxCues+1) {
		if i > 0 && len(part) > 0 {
			e.act(part[0] % actions)
			e.collect()
			part = part[1:]
		}
		e.peer.write(e.reveal(part))
		e.collect()
	}
}

func (e *exposed) act(action byte) {
	switch action {
	case othersTagged, othersUntagged:
		flags, tag := wire.Untagged, uint64(0)
		if action == othersTagged {
			flags, tag = 0, 2
		}
		if e.othersSent++; e.othersSent <= e.ep.cfg.Depth { // it keeps to its credit
			e.other.write(rawFrame(wire.KindAnnounce, flags, 0, tag, 0, uint64(e.othersSent), words(8)))
		}
		e.pass(4 * pauseTick)
	case recvAgain:
		check(e.ep.Recv(e.buffer(200, false, true), fabric.RecvOp{Tag: 2, Context: e.context()}))
	case discardAll:
		check(e.ep.Recv(nil, fabric.RecvOp{Ignore: ^uint64(0), Flags: fabric.Discard, Context: e.context()}))
	default:
		_ = e.ep.Cancel(uint64(action)) // it may have ended
		e.pass(2 * grace)
	}
}

func expose(t *testing.T, mode, version byte) *exposed {
	net := newSimNet(uint64(mode))
	net.direct, net.traits.Coalesce, net.framer = mode&1 != 0, mode&2 != 0, mode%3 == 0
	dc, ec := fabric.DomainConfig{}, fabric.EndpointConfig{EagerLimit: 64}
	if mode&4 != 0 {
		dc.UnexpectedBytes, ec.Window, ec.Depth, ec.Announcements = 1, 1, 2, 1
	}
	e := &exposed{rig: newRig(t, net, dc, ec), arena: bytes.Clone(blank[:8192]), allowed: make([]bool, 8192), ended: map[uint64]int{}}
	var h, other fabric.Peer
	e.ids, e.lent = map[uint64]uint64{}, map[uint64][]span{}
	e.peer, h = e.admitAs(1, version)
	e.other, other = e.admitAs(2, version)
	ep := e.ep
	for _, rights := range []fabric.Access{fabric.RemoteRead, fabric.RemoteWrite, fabric.RemoteAtomic, fabric.RemoteRead | fabric.RemoteWrite} {
		r, err := ep.Register(e.buffer(128, rights&^fabric.RemoteWrite != 0, rights&^fabric.RemoteRead != 0), fabric.RegionConfig{Access: rights})
		check(err)
		e.regions = append(e.regions, r)
		e.keys = append(e.keys, r.Handle().Parts().Key)
	}
	e.unowned = nil
	theirs := fabric.HandleParts{Key: 1, Len: 1 << 20}.Handle()
	for _, to := range []fabric.Peer{h, other} {
		ours := to == h // the other peer's ops are not this one's to touch
		check(ep.Send(e.buffer(200, ours, false), fabric.SendOp{To: to, Context: e.context()}))
		check(ep.Read(e.buffer(100, false, ours), fabric.RMAOp{Peer: to, Region: theirs, Context: e.context()}))
		check(ep.Recv(e.buffer(30, false, ours), fabric.RecvOp{From: to, Tag: 1, Rest: [][]byte{e.buffer(30, false, ours)}, Context: e.context()}))
	}
	check(ep.Send(nil, fabric.SendOp{To: h, Flags: fabric.Delivered, Context: e.context()}))
	check(ep.Write(e.buffer(50, true, false), fabric.RMAOp{Peer: h, Region: theirs, Context: e.context()}))
	check(ep.Atomic(make([]byte, 8), fabric.AtomicOp{
		Peer: h, Region: theirs, Kind: fabric.AtomicAdd, Type: fabric.Int64, Result: e.buffer(8, false, true), Context: e.context(),
	}))
	check(ep.Recv(e.buffer(300, false, true), fabric.RecvOp{Tag: 2, Context: e.context()}))
	check(ep.Recv(e.buffer(100, false, true), fabric.RecvOp{Flags: fabric.Untagged | fabric.Multi, Context: e.context()}))
	e.run()
	e.before = bytes.Clone(e.arena)
	return e
}
