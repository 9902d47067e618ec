package fabtests

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"syscall"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func connectionCases() []*spec {
	return []*spec{
		{name: "connection/simultaneous", guarantee: order, variants: everyWay, body: simultaneousDials,
			checks: "when both sides dial at once, one link survives, and every message arrives once and in order"},
		{name: "connection/first-contact", guarantee: order, variants: []variant{local, manualMin}, ranks: 16, body: firstContact,
			checks: "16 fresh endpoints all send to all, themselves included"},
		{name: "connection/receive-dials", guarantee: lostPeer, variants: everyWay, body: receiveMakesLink,
			checks: "a receive from one peer makes the link, which PeerInfo then describes"},
		{name: "connection/disconnect", guarantee: brokenLink, variants: everyWay, queue: 2, body: disconnect,
			checks: "both sides of a broken link fail its operations, nothing is replayed, and the next post makes a new link"},
		{name: "connection/disconnect-delivers", guarantee: brokenLink, variants: defaultSizes, body: disconnectDelivers,
			checks: "what was sent before Disconnect can still be received"},
		{name: "connection/report-loss", guarantee: brokenLink, variants: everyWay, body: reportLoss,
			tune:   func(s *settings) { s.endpoint.ReportLoss = true },
			checks: "each side learns of a lost link once, with nothing pending"},
		{name: "connection/refused", guarantee: brokenLink, variants: everyWay, bare: true, body: refusedThenServed,
			checks: "a send to a well-known address where nobody listens is refused, and works once somebody does"},
	}
}

// deadName returns the name of an endpoint that has been closed.
func (r *rank) deadName() fabric.Name {
	n := r.open(nil)
	defer n.shut()
	return n.ep.Name()
}

// lost requires that an operation ends in an error that names a lost peer.
func (n *node) lost(op fabric.Op, context uint64, peer fabric.Peer) fabric.Completion {
	c := n.fails(op, context, fabric.ErrPeerLost)
	var failure *fabric.OpError
	require.ErrorAs(n.r, c.Err, &failure)
	require.Equal(n.r, peer, c.Peer)
	require.Equal(n.r, peer, failure.Peer)
	return c
}

func (r *rank) tryListen(address, key string) (*node, error) {
	n, err := r.tryOpen(func(s *settings) { s.endpoint.Listen, s.endpoint.Key = address, key })
	if errors.Is(err, fabric.ErrNotSupported) {
		r.skip("the provider has no well-known addresses: " + err.Error())
	}
	if err == nil {
		r.cleanup(n.abandon)
	}
	return n, err
}

// listen opens a node at a well-known address.
func (r *rank) listen(address, key string) *node {
	n, err := r.tryListen(address, key)
	require.NoError(r, err)
	return n
}

func (r *rank) anyPort() string { return net.JoinHostPort(r.job.Host, "0") }

// freeAddress returns a well-known address where this rank has just listened.
// Its port is below those that Linux hands out, so that it stays free.
func (r *rank) freeAddress() string {
	for tries := 0; ; tries++ {
		address := net.JoinHostPort(r.job.Host, strconv.Itoa(20000+rand.IntN(12000)))
		n, err := r.tryListen(address, "")
		if err == nil {
			n.shut()
			return address
		}
		require.Less(r, tries, 20, "no port is free: %v", err)
	}
}

func (r *rank) wellKnown(address, key string) fabric.Name {
	name, err := fabric.ParseName(address)
	require.NoError(r, err)
	return name.WithKey(key)
}

func simultaneousDials(r *rank) {
	for range r.count(16, 500) {
		r.meet()
		r.exchange(traffic{to: []fabric.Peer{r.other}, senders: 1, count: 50, sizes: []int{8, 0, 100}, inject: true})
		r.meet()
		s := r.ep.Stats()
		require.Equal(r, 1, s.Links)
		require.Zero(r, s.LinksLost)
		r.quiet()
		r.rejoin(nil)
	}
}

func firstContact(r *rank) {
	r.exchange(traffic{to: r.peers, senders: r.size, count: 2, sizes: []int{8}, inject: true})
}

func receiveMakesLink(r *rank) {
	r.on(1, func() { r.recv(nil, fabric.RecvOp{From: r.other}) })
	r.until("the link", func() bool { return r.link(r.other).State == fabric.LinkUp })
	info := r.link(r.other)
	require.NotEmpty(r, info.Path)
	require.NoError(r, info.Err)
	r.both(func() { r.give(r.other, 0, 0) }, func() { r.ok(fabric.OpRecv, 0) })
}

func disconnect(r *rank) {
	require.NoError(r, r.ep.Disconnect(r.other), "with no link")
	r.meet()
	for breaker := range 2 {
		r.greet()
		r.recv(nil, fabric.RecvOp{From: r.other, Tag: 1, Context: 1})
		r.recv(nil, fabric.RecvOp{Tag: 2, Context: 2})
		r.send(make([]byte, large), fabric.SendOp{To: r.other, Tag: 3, Context: 3})
		r.arrival(fabric.RecvOp{Tag: 3})
		r.meet()
		r.on(breaker, func() { require.NoError(r, r.ep.Disconnect(r.other)) })
		r.lost(fabric.OpRecv, 1, r.other)
		r.lost(fabric.OpSend, 3, r.other)
		info := r.link(r.other)
		require.Equal(r, fabric.LinkDown, info.State)
		require.Error(r, info.Err)
		r.quiet() // the receive from any peer goes on
		r.meet()

		r.give(r.other, 2, 0)
		r.ok(fabric.OpRecv, 2)
		r.nothingToPeek(fabric.RecvOp{Tag: 3})
		r.meet()
	}
}

func disconnectDelivers(r *rank) {
	r.greet()
	r.on(1, func() {
		r.give(r.other, 99, 8) // input that rank 0 may leave unread
		r.lossy = true         // or that may still be on its way
	})
	r.on(0, func() {
		for tag := range uint64(burst) {
			r.give(r.other, tag, 24)
		}
		require.NoError(r, r.ep.Disconnect(r.other))
	})
	r.on(1, func() {
		r.awaitLinkDown(r.other)
		receiveBurst(r)
	})
}

func reportLoss(r *rank) {
	r.greet()
	r.on(0, func() { require.NoError(r, r.ep.Disconnect(r.other)) })
	r.lost(fabric.OpPeerLost, 0, r.other)
	r.meet()
	r.greet()
	r.quiet()
	r.meet()
	r.on(1, func() { r.shut() })
	r.on(0, func() {
		r.lost(fabric.OpPeerLost, 0, r.other)
		require.EqualValues(r, 2, r.ep.Stats().LinksLost)
	})
}

func refusedThenServed(r *rank) {
	var address string
	r.on(1, func() { address = r.freeAddress() })
	address = share(r, 1, address)
	r.on(0, func() {
		r.node = r.open(nil)
		r.other = r.insert(r.wellKnown(address, address))
		for range 2 {
			r.send([]byte{1}, fabric.SendOp{To: r.other, Tag: 1})
			require.ErrorIs(r, r.lost(fabric.OpSend, 0, r.other).Err, syscall.ECONNREFUSED)
		}
	})
	r.on(1, func() { r.node = r.listen(address, address) })
	r.both(func() { r.give(r.other, 1, 8) }, func() { r.expect(fabric.AnyPeer, 1, 8) })
}
