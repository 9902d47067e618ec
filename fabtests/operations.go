package fabtests

import (
	"errors"
	"syscall"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func operationCases() []*spec {
	return needing(fabric.Operations, []*spec{
		{name: "operations/peer-counts", guarantee: once, variants: mixed, ranks: 3, needs: fabric.RMA | fabric.Counters, body: peerCounts,
			checks: "messages, and remote accesses made, served and refused, are counted for the right peer"},
		{name: "operations/departed", guarantee: answerable, variants: mixed, bare: true, body: departedPeers,
			checks: "senders that come and go leave their counts in the totals, and no entry"},
		{name: "operations/successor", guarantee: brokenLink, variants: mixed, bare: true, body: successor,
			checks: "an endpoint that stops listening keeps its links, and its address is free for another until it takes it again"},
	})
}

// counted returns the entry for a peer, and checks that all add up.
func (n *node) counted(peer fabric.Peer) (entry fabric.PeerStats) {
	var sum fabric.Traffic
	for _, s := range n.ep.PeerStats() {
		if sum.Add(s.Traffic); s.Peer == peer {
			entry = s
		}
	}
	s := n.ep.Stats()
	require.Equal(n.r, []uint64{s.Sends, s.BytesSent, s.Recvs, s.BytesReceived, s.Served},
		[]uint64{sum.Sends, sum.BytesSent, sum.Recvs, sum.BytesReceived, sum.Served})
	return entry
}

func peerCounts(r *rank) {
	counter, err := r.ep.OpenCounter() // so that a device's accesses are seen
	require.NoError(r, err)
	t := r.expose(4096, fabric.RegionConfig{Access: readWrite, Counter: counter})
	size := func(rank int) int { return 100 + rank*large }
	if r.id != 1 {
		r.give(t.peer, 1, size(r.id))
		r.write(make([]byte, 10+r.id), t.at(0))
		r.ok(fabric.OpWrite, 0)
		r.read(make([]byte, 1000), t.at(0))
		r.ok(fabric.OpRead, 0)
		r.read(make([]byte, 1000), t.at(4000))
		r.fails(fabric.OpRead, 0, fabric.ErrOutOfRange)
		want := fabric.Traffic{Sends: 1, BytesSent: uint64(size(r.id)), RemoteAccesses: 3, Errors: 1, LinksMade: 1}
		require.Equal(r, want, r.counted(t.peer).Traffic)
	} else {
		r.expect(r.peers[0], 1, size(0))
		r.expect(r.peers[2], 1, size(2))
	}
	r.meet()
	r.on(1, func() {
		for _, rank := range []int{0, 2} {
			want := fabric.Traffic{Recvs: 1, BytesReceived: uint64(size(rank)), Served: 2, BytesServed: uint64(1010 + rank), Denied: 1, LinksMade: 1}
			entry, link := r.counted(r.peers[rank]), r.link(r.peers[rank])
			require.Equal(r, want, entry.Traffic)
			require.Equal(r, link.Path, entry.Path)
			require.Equal(r, link.Remote, entry.Remote)
			require.NotEmpty(r, entry.Name)
		}
	})
	r.meet()
}

func departedPeers(r *rank) {
	const clients = 5
	r.node = r.open(nil)
	server := share(r, 1, r.ep.Name())
	r.both(func() {
		own := r.node
		for range clients {
			r.node = r.open(nil)
			r.give(r.insert(server), 1, 8)
			r.shut()
		}
		r.node = own
	}, func() {
		for range clients {
			r.expect(fabric.AnyPeer, 1, 8)
		}
		r.until("the entries to go", func() bool { return len(r.ep.PeerStats()) == 1 })
		want := fabric.Traffic{Recvs: clients, BytesReceived: 8 * clients, LinksMade: clients, LinksLost: clients}
		require.Equal(r, want, r.counted(fabric.AnyPeer).Traffic)
	})
}

func successor(r *rank) {
	r.node = r.open(nil)
	own := r.node
	var address string
	r.on(1, func() {
		address = r.freeAddress()
		r.node = r.listen(address, "")
	})
	name := r.wellKnown(share(r, 1, address), "")
	old, peer := r.node, fabric.AnyPeer
	exchange := func() {
		r.both(func() {
			p := r.insert(name)
			r.give(p, 1, 8)
			r.expect(p, 2, large)
		}, func() {
			peer = r.expect(fabric.AnyPeer, 1, 8)
			r.give(peer, 2, large)
		})
	}
	exchange()
	r.on(1, func() {
		err := old.ep.SetListening(false)
		if errors.Is(err, fabric.ErrNotSupported) {
			r.skip(err.Error())
		}
		require.NoError(r, err)
		next := r.listen(address, "")
		require.ErrorIs(r, old.ep.SetListening(true), syscall.EADDRINUSE)
		next.shut()
	})
	exchange()
	r.on(1, func() {
		require.Zero(r, old.ep.Stats().LinksLost)
		require.NoError(r, old.ep.SetListening(true))
	})
	r.on(0, func() { r.node = r.open(nil) })
	exchange()
	r.on(1, func() { require.NoError(r, own.ep.SetListening(false), "an ephemeral endpoint") })
}
