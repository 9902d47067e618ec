package fabtests

import (
	"slices"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// In most of these cases rank 0 stops rank 1. Whatever must not wait for that rank is
// awaited while it is stopped, so a provider that does wait hangs.

// stoppable are the variants for that. With manual progress a transfer stands exactly
// where the case wants it. Without, it may be anywhere.
var stoppable = []variant{procs, single}

func pausedCases() []*spec {
	return needing(fabric.PausedPeers, slices.Concat(abandonCases(), lossCases(), []*spec{
		{name: "paused/wildcard", guarantee: lostPeer, variants: stoppable, ranks: 3, body: pausedSender(0), needs: fabric.Messages,
			checks: "a stopped sender does not pin a receive from any peer, and its messages come whole and in order later"},
		{name: "paused/multi", guarantee: lostPeer, variants: stoppable, ranks: 3, body: pausedSender(fabric.Multi),
			needs:  fabric.Messages | fabric.MultiRecv,
			checks: "a stopped sender does not pin a Multi buffer, and its messages come whole and in order later"},
		{name: "paused/discard", guarantee: bounded, variants: defaultSizes, body: discard,
			checks: "Discard drops the messages that it matches and no receive awaits, until it is cancelled, and their senders succeed"},
		{name: "paused/transmitted", guarantee: sent, variants: stoppable, ranks: 3, body: transmitted,
			checks: "a Transmitted send to a stopped peer completes, and arrives with all before it though its sender dies"},
	}))
}

// whileStopped runs a step on rank 0, while rank 1's process is stopped.
func (r *rank) whileStopped(step func()) {
	r.on(0, func() {
		r.freeze(1)
		step()
		r.signal(1, syscall.SIGCONT)
	})
}

// beyondMedium is the size of a message that no medium holds all of. It is above 1 MiB.
func (r *rank) beyondMedium() int { return r.bulk(12*mib) + 5 }

// sendInHalves sends from two pieces, which few transports move without the sender's help.
func (n *node) sendInHalves(buf []byte, op fabric.SendOp) {
	op.Rest = [][]byte{buf[len(buf)/2:]}
	n.send(buf[:len(buf)/2], op)
}

// A server has one untagged receive, and posts it again when it has ended.
type server struct {
	r      *rank
	buf    []byte
	op     fabric.RecvOp
	posted bool
	sizes  map[fabric.Peer][]int // of each client's messages
	served map[fabric.Peer]int
}

func (s *server) post() {
	if !s.posted {
		s.r.recv(s.buf, s.op)
		s.posted = true
	}
}

// serve goes on until it has all of one client's messages, and its buffer back.
func (s *server) serve(client fabric.Peer) {
	r := s.r
	for s.served[client] < len(s.sizes[client]) {
		s.post()
		c := r.next()
		require.NoError(r, c.Err)
		s.posted = c.Op == fabric.OpRecv && s.op.Flags&fabric.Multi != 0
		if c.Op == fabric.OpRecv {
			require.EqualValues(r, s.served[c.Peer], c.Data, "the number of a client's next message")
			require.Equal(r, s.sizes[c.Peer][c.Data], c.Len)
			r.holds(s.buf[c.Offset:][:c.Len], c.Data)
			s.served[c.Peer]++
		}
	}
}

func pausedSender(flags fabric.Flags) func(*rank) {
	return func(r *rank) {
		r.greet()
		big := r.bulk(8*mib) + 8
		for _, sizes := range [][]int{{large}, {large, 8}, {big, 8, large}} {
			r.servePastPaused(flags, sizes)
		}
		require.Zero(r, r.ep.Stats().LinksLost)
	}
}

func (r *rank) servePastPaused(flags fabric.Flags, sizes []int) {
	others := []int{8, large, 8}
	r.on(1, func() {
		for i, size := range sizes {
			r.sendInHalves(pattern(uint64(i), size), fabric.SendOp{To: r.other, Data: uint64(i), Flags: fabric.Untagged})
		}
		r.give(r.other, 1, 1)
	})
	switch r.id {
	case 0:
		paused, other := r.peers[1], r.peers[2]
		s := server{
			r: r, buf: make([]byte, sizes[0]+64), op: fabric.RecvOp{Flags: fabric.Untagged | flags},
			sizes: map[fabric.Peer][]int{paused: sizes, other: others}, served: map[fabric.Peer]int{},
		}
		r.expect(paused, 1, 1) // so the others have been announced
		r.freeze(1)
		s.post()
		tell(r, 2, true)
		s.serve(other)
		r.signal(1, syscall.SIGCONT)
		if s.serve(paused); s.posted {
			r.cancelLate(0)
			r.take(fabric.OpRelease, 0)
		}
	case 1:
		for range sizes {
			r.ok(fabric.OpSend, 0)
		}
	case 2:
		hear[bool](r, 0)
		r.giveUntagged(others...)
	}
	r.meet()
}

func discard(r *rank) {
	const late, awaited, unrelated, discarding = 0x10, 0x11, 0x20, 1
	buf := make([]byte, large)
	r.on(1, func() {
		r.give(r.other, late, 8)
		r.send(buf, fabric.SendOp{To: r.other, Tag: late})
		r.give(r.other, unrelated, 8)
	})
	r.both(func() {
		r.arrival(fabric.RecvOp{Tag: unrelated})
		require.ErrorIs(r, r.ep.Recv(buf, fabric.RecvOp{Flags: fabric.Discard}), fabric.ErrInvalid)
		r.recv(nil, fabric.RecvOp{Tag: late, Ignore: 0xf, Flags: fabric.Discard, Context: discarding})
		r.recv(buf, fabric.RecvOp{Tag: awaited})
	}, func() { r.ok(fabric.OpSend, 0) })
	r.both(func() {
		r.ok(fabric.OpRecv, 0)
		r.holds(buf, awaited)
		r.expect(r.other, unrelated, 8)
		r.expect(r.other, unrelated, 8)
		r.nothingToPeek(fabric.RecvOp{Ignore: anyTag})
		require.EqualValues(r, 4, r.ep.Stats().Discarded)
		require.Zero(r, r.ep.Stats().QueuedBytes)
		r.quiet()
		require.NoError(r, r.ep.Cancel(discarding))
		r.fails(fabric.OpRecv, discarding, fabric.ErrCanceled)
	}, func() {
		r.give(r.other, late, 8)
		r.give(r.other, awaited, large)
		r.give(r.other, awaited, large)
		r.give(r.other, unrelated, 8)
	})
	r.both(func() {
		r.arrival(fabric.RecvOp{Tag: late})
		r.expect(r.other, late, 8)
	}, func() { r.give(r.other, late, 8) })
}

func transmitted(r *rank) {
	const count, size = 8, 1000
	switch r.id {
	case 0:
		hear[bool](r, 1)
		r.freeze(1)
		tell(r, 2, true)
		hear[bool](r, 2)
		r.kill(2)
		r.signal(1, syscall.SIGCONT)
	case 1:
		r.expect(r.peers[2], count, 1)
		tell(r, 0, true)
		r.awaitLinkDown(r.peers[2])
		for tag := range uint64(count) {
			r.expect(fabric.AnyPeer, tag, size)
		}
	case 2:
		r.give(r.peers[1], count, 1)
		hear[bool](r, 0)
		for tag := range uint64(count) {
			op := fabric.SendOp{To: r.peers[1], Tag: tag, Flags: fabric.Inject | fabric.More}
			if tag == count-1 {
				op.Flags = fabric.Transmitted
			}
			r.send(pattern(tag, size), op)
		}
		if len(r.got) == 0 && !r.wait(r.within(r.limit(2*time.Second))) {
			r.skip("Transmitted waits for the peer's process: the transport cannot tell what has reached its host")
		}
		r.ok(fabric.OpSend, 0)
		r.still = true
		tell(r, 0, true)
		r.awaitDeath()
	}
}
