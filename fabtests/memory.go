package fabtests

import (
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// These cases flood rank 1, whose heap is its own in a run across processes.

const (
	// keptForReuse is what a provider may still hold after a flood: 4 MiB of
	// buffers, and a few thousand records.
	keptForReuse = 6 * mib
	// bytesForOne is what one operation or announcement may take, beside its payload.
	bytesForOne = kib
	// floodBatch is the number of operations with which a flood is drained at a time.
	floodBatch = 128
)

func memoryCases() []*spec {
	onlySingle := []variant{single}
	roomy := func(s *settings) { s.cq.Size, s.endpoint.SendQueue, s.endpoint.RecvQueue = 1<<22, 1<<22, 1<<22 }
	// The first release did not promise these bounds, and no provider of it has Requests.
	return needing(fabric.Requests, []*spec{
		{name: "memory/messages", guarantee: bounded, variants: []variant{procs, single}, body: floodOfMessages,
			checks: "unexpected messages take no more of the heap than their cap, and give it back"},
		{name: "memory/announcements", guarantee: bounded, variants: onlySingle, body: floodOfAnnouncements, tune: roomy,
			checks: "announced messages take little memory each, and give it back, at the sender too"},
		{name: "memory/receives", guarantee: bounded, variants: onlySingle, body: alone(floodOfReceives), tune: roomy,
			checks: "posted receives take little memory each, and give it back when they are matched or cancelled"},
		{name: "memory/sends", guarantee: bounded, variants: onlySingle, body: floodOfSends, tune: roomy,
			checks: "sends that wait for credit take little memory each, and give it back"},
		{name: "memory/completions", guarantee: bounded, variants: onlySingle, body: alone(floodOfCompletions),
			checks: "completions give their memory back once they are read or handled"},
	})
}

// floodLength is enough that a hundred bytes kept for each item would show.
func (r *rank) floodLength() int { return r.count(60_000, 600_000) }

// A heap is the size of rank 1's heap before a flood. On other ranks it checks nothing.
type heap struct {
	r      *rank
	before int
}

func (r *rank) heap() heap { return heap{r, heapInUse()} }

func (h heap) grewAtMost(limit int, what string) {
	if h.r.id == 1 {
		require.LessOrEqual(h.r, heapInUse()-h.before, limit+mib/2, "growth of the heap with %s", what)
	}
}

func (h heap) isGivenBack(what string) {
	if h.r.id != 1 {
		return
	}
	kept := 0
	settled := h.r.soon(func() bool {
		h.r.quiet()
		kept = heapInUse() - h.before
		return kept <= keptForReuse
	})
	require.True(h.r, settled, "%d KiB of the heap are still held after %s", kept/kib, what)
}

// drain reads so many completions and keeps none. Each must end in want, which may be nil.
func (r *rank) drain(count int, want error) {
	for range count {
		if err := r.next().Err; err != nil || want != nil {
			require.ErrorIs(r, err, want)
		}
	}
}

// receiveFlood receives the messages with the tags from 0 to count-1.
func (r *rank) receiveFlood(count, size int) {
	buf := make([]byte, floodBatch*size)
	for first := 0; first < count; first += floodBatch {
		n := min(floodBatch, count-first)
		for i := range n {
			r.recv(buf[i*size:][:size], fabric.RecvOp{Tag: uint64(first + i)})
		}
		r.drain(n, nil)
	}
}

func floodOfMessages(r *rank) {
	const window, announcements = 256 * kib, 16
	budget := 400 * r.floodLength()
	for _, size := range []int{8, min(kib+1, r.info.Limits.InjectSize)} {
		r.rejoin(func(s *settings) {
			s.domain.UnexpectedBytes = budget
			s.endpoint = fabric.EndpointConfig{Window: window, Depth: announcements, Announcements: announcements, SendQueue: r.count(1024, 1024)}
		})
		r.greet()
		h, buf, sent := r.heap(), make([]byte, size), 0
		r.meet()
		for full := false; !full; full = share(r, 1, r.ep.Stats().Announcements > 0) {
			r.on(0, func() {
				sent += r.saturate(func(i int) error {
					return r.ep.Send(buf, fabric.SendOp{To: r.other, Tag: uint64(sent + i), Flags: fabric.Inject})
				})
			})
		}
		h.grewAtMost(budget+budget/10+window, "messages up to their cap")
		sent = share(r, 0, sent)
		r.on(1, func() { r.receiveFlood(sent, size) })
		h.isGivenBack("every message was received")
	}
}

func floodOfAnnouncements(r *rank) {
	const size = 8
	count, buf := r.floodLength()/2, make([]byte, size)
	r.rejoin(func(s *settings) { s.endpoint.EagerLimit, s.endpoint.Announcements = 1, count })
	r.greet()
	h := r.heap()
	for sender := range 2 {
		r.on(sender, func() {
			for tag := range uint64(count) {
				r.send(buf, fabric.SendOp{To: r.other, Tag: tag, Flags: fabric.Quiet})
			}
		})
		r.on(1-sender, func() { r.until("the announcements", func() bool { return r.ep.Stats().Announcements == count }) })
		h.grewAtMost(count*bytesForOne, "announced messages")
		if r.meet(); r.id == sender {
			require.NoError(r, r.ep.Flush(r.ctx, r.other))
		} else {
			r.receiveFlood(count, size)
		}
		r.meet()
		h.isGivenBack("every announced message was received")
	}
}

func floodOfReceives(r *rank) {
	count, h := r.floodLength(), r.heap()
	postAll := func() {
		for tag := range uint64(count) {
			r.recv(nil, fabric.RecvOp{Tag: tag << 1, Ignore: tag & 1, Context: 1})
		}
		h.grewAtMost(count*bytesForOne, "posted receives")
	}
	postAll()
	for tag := count - 1; tag >= 0; tag-- { // the oldest is matched last
		r.send(nil, fabric.SendOp{To: r.peers[r.id], Tag: uint64(tag) << 1, Flags: fabric.Inject})
		r.drain(1, nil)
	}
	h.isGivenBack("every receive was matched")
	postAll()
	require.NoError(r, r.ep.Cancel(1))
	r.drain(count, fabric.ErrCanceled)
	h.isGivenBack("every receive was cancelled")
}

func floodOfSends(r *rank) {
	count, buf := r.floodLength(), make([]byte, min(128, r.info.Limits.InjectSize))
	r.greet()
	h := r.heap()
	r.whileStill(1, func() { // so no credit comes back
		for tag := range uint64(count) {
			r.send(buf, fabric.SendOp{To: r.other, Tag: tag, Flags: []fabric.Flags{fabric.Inject, fabric.Quiet}[tag%2]})
		}
		h.grewAtMost(count*(bytesForOne+len(buf)), "queued sends")
	})
	r.both(func() { r.receiveFlood(count, len(buf)) }, func() { require.NoError(r, r.ep.Flush(r.ctx, r.other)) })
	h.isGivenBack("every send has ended")
}

func floodOfCompletions(r *rank) {
	count, handled, h := 3*r.floodLength(), 0, r.heap()
	ch, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: 1, Handler: func(fabric.Completion) { handled++ }})
	require.NoError(r, err)
	for range count {
		require.NoError(r, r.ep.Post(fabric.Completion{}))
	}
	r.drain(count, nil)
	h.isGivenBack("every completion was read")
	for range count {
		require.NoError(r, ch.Post(fabric.Completion{}))
	}
	r.until("the handler", func() bool { return handled == count })
	h.isGivenBack("every completion was handled")
}
