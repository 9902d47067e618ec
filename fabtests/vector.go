package fabtests

import (
	"context"
	"errors"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func vectorCases() []*spec {
	return []*spec{
		{name: "vector/insert", guarantee: answerable, variants: mixed, body: countedInserts,
			checks: "inserts are counted, make no link, and are all or none; names survive their text and binary forms"},
		{name: "vector/context", guarantee: answerable, variants: onlyLocal, needs: fabric.DomainObjects, body: insertContext,
			checks: "InsertContext inserts all the names or none, and gives up on a look-up when its context ends"},
		{name: "vector/reinsert", guarantee: answerable, variants: everyWay, ranks: 3, body: reinserts,
			checks: "a name that is inserted again reaches its peer, and the old handle is an error, never another peer"},
		{name: "vector/remove", guarantee: answerable, variants: defaultSizes, body: removal,
			checks: "the last Remove fails the peer's operations, drops its messages and ends its link"},
		{name: "vector/stranger", guarantee: answerable, variants: everyWay, bare: true, body: strangerAdopted,
			checks: "a sender that was not inserted can be answered, and a later Insert adopts its handle"},
		{name: "vector/reclaim", guarantee: answerable, variants: defaultSizes, bare: true, body: strangerReclaimed,
			checks: "a stranger's handle lasts until its link is down and its messages are received, and is then an error"},
		{name: "vector/shared", guarantee: order, variants: everyWay, body: sharedQueueAndVector,
			checks: "endpoints that share a queue and a vector keep their messages apart, and outlive each other"},
	}
}

// stale requires that every call refuses a handle.
func (n *node) stale(p fabric.Peer) {
	_, lookup := n.av.Lookup(p)
	_, info := n.ep.PeerInfo(p)
	_, _, peek := n.ep.Peek(fabric.RecvOp{From: p})
	for call, err := range map[string]error{
		"Send": n.ep.Send(nil, fabric.SendOp{To: p}), "Recv": n.ep.Recv(nil, fabric.RecvOp{From: p}), "Peek": peek,
		"Flush": n.ep.Flush(n.r.ctx, p), "Disconnect": n.ep.Disconnect(p), "PeerInfo": info,
		"Lookup": lookup, "Remove": n.av.Remove(p),
	} {
		require.ErrorIs(n.r, err, fabric.ErrBadPeer, call)
	}
}

func (n *node) link(p fabric.Peer) fabric.PeerInfo {
	info, err := n.ep.PeerInfo(p)
	require.NoError(n.r, err)
	return info
}

func (n *node) awaitLinkDown(p fabric.Peer) {
	n.until("the link to go down", func() bool { return n.link(p).State == fabric.LinkDown })
}

func countedInserts(r *rank) {
	name := r.names[1-r.id]
	binary, err := name.MarshalBinary()
	require.NoError(r, err)
	var again fabric.Name
	require.NoError(r, again.UnmarshalBinary(binary))
	require.Equal(r, r.other, r.insert(again))
	require.NotEqual(r, r.peers[0], r.peers[1])

	_, err = r.av.InsertAll([]fabric.Name{name, {}})
	require.ErrorIs(r, err, fabric.ErrInvalid)
	require.NoError(r, r.av.Remove(r.other))
	found, err := r.av.Lookup(r.other)
	require.NoError(r, err)
	require.True(r, found == name, "Lookup gave %v", found)
	require.Equal(r, fabric.LinkNone, r.link(r.other).State)
	r.meet()
	r.greet()
	require.NoError(r, r.av.Remove(r.other), "two inserts succeeded")
	r.stale(r.other)
	r.stale(r.other + 1000)
}

func insertContext(r *rank) {
	peers, err := r.av.InsertContext(r.ctx, r.names...)
	r.supported("InsertContext", err)
	require.Equal(r, r.peers, peers)
	name := r.names[1-r.id]
	require.ErrorIs(r, errorOf(r.av.InsertContext(r.ctx, name, fabric.Name{})), fabric.ErrInvalid)

	// This host needs no name server, and nothing dials it. Its look-up is so quick that
	// it may now and then end before the context is seen.
	host, gaveUp := r.wellKnown("localhost:1", ""), false
	for tries := 0; !gaveUp; tries++ {
		require.Less(r, tries, 10, "look-ups that went on although their context had ended")
		peers, err := r.av.InsertContext(r.endedContext(), name, host)
		if errors.Is(err, fabric.ErrNotSupported) {
			r.skip("the provider has no well-known addresses: " + err.Error())
		}
		gaveUp = errors.Is(err, context.Canceled)
		require.True(r, gaveUp || err == nil, "the look-up ended with %v", err)
		for _, p := range peers {
			require.NoError(r, r.av.Remove(p))
		}
	}

	require.NoError(r, r.av.Remove(r.other))
	r.meet()
	r.greet()
	require.NoError(r, r.av.Remove(r.other), "two inserts succeeded")
	r.stale(r.other)
}

func reinserts(r *rank) {
	for round := range r.count(20, 1000) {
		r.greet()
		r.both(func() {
			old := [2]fabric.Peer(r.peers[1:])
			require.NoError(r, errors.Join(r.av.Remove(old[0]), r.av.Remove(old[1])))
			r.stale(old[0])
			first := 1 + round%2 // so that each takes the other's place
			peers, err := r.av.InsertAll([]fabric.Name{r.names[first], r.names[3-first]})
			require.NoError(r, err)
			r.peers[first], r.peers[3-first] = peers[0], peers[1]
			r.stale(old[0])
			r.stale(old[1])
		}, func() { r.awaitLinkDown(r.other) })
	}
	r.on(0, func() {
		for id := 1; id < r.size; id++ {
			r.send(pattern(uint64(id), 1), fabric.SendOp{To: r.peers[id], Tag: uint64(id)})
			r.ok(fabric.OpSend, 0)
		}
	})
	if r.id != 0 {
		r.expect(r.other, uint64(r.id), 1)
	}
}

func removal(r *rank) {
	r.on(1, func() {
		r.give(r.other, 1, 8)
		r.recv(nil, fabric.RecvOp{From: r.other, Tag: 2, Context: 2})
	})
	r.both(func() {
		r.arrival(fabric.RecvOp{Tag: 1})
		r.recv(nil, fabric.RecvOp{From: r.other, Tag: 2, Context: 2})
		r.send(make([]byte, large), fabric.SendOp{To: r.other, Tag: 3, Context: 3})
		require.NoError(r, r.av.Remove(r.other))
		r.fails(fabric.OpRecv, 2, fabric.ErrBadPeer)
		r.fails(fabric.OpSend, 3, fabric.ErrBadPeer)
		r.nothingToPeek(fabric.RecvOp{Ignore: anyTag})
		require.Zero(r, r.ep.Stats().QueuedBytes)
	}, func() { r.lost(fabric.OpRecv, 2, r.other) })
}

// strangers opens the ranks' endpoints, and tells only rank 1 of rank 0.
func (r *rank) strangers() {
	r.node = r.open(nil)
	if name := share(r, 0, r.ep.Name()); r.id != 0 {
		r.other = r.insert(name)
	}
}

func strangerAdopted(r *rank) {
	r.strangers()
	r.both(func() {
		r.other = r.expect(fabric.AnyPeer, 1, 8)
		name, err := r.av.Lookup(r.other)
		require.NoError(r, err)
		require.True(r, name.IsZero(), "Lookup of a stranger gave %v", name)
		r.give(r.other, 2, large)
		r.expect(r.other, 3, large)
	}, func() {
		r.give(r.other, 1, 8)
		r.expect(r.other, 2, large)
		r.give(r.other, 3, large)
	})
	name := share(r, 1, r.ep.Name())
	r.on(0, func() { require.Equal(r, r.other, r.insert(name)) })
	r.on(1, func() { require.NoError(r, r.ep.Disconnect(r.other)) })
	r.awaitLinkDown(r.other)
	r.meet()
	r.both(func() { r.give(r.other, 4, 8) }, func() { r.expect(fabric.AnyPeer, 4, 8) })
}

func strangerReclaimed(r *rank) {
	r.strangers()
	var first fabric.Peer
	r.on(1, func() {
		r.give(r.other, 1, 8)
		r.shut()
		r.node = r.open(nil)
	})
	r.on(0, func() {
		first = r.arrival(fabric.RecvOp{Tag: 1}).From
		r.awaitLinkDown(first)
		r.expect(first, 1, 8)
		r.until("the handle to go stale", func() bool {
			_, err := r.av.Lookup(first)
			return err != nil
		})
		r.stale(first)
	})
	name := share(r, 0, r.ep.Name())
	r.both(func() {
		require.NotEqual(r, first, r.expect(fabric.AnyPeer, 2, 8))
		r.stale(first)
	}, func() { r.give(r.insert(name), 2, 8) })
}

func sharedQueueAndVector(r *rank) {
	twin, err := r.dom.OpenEndpoint(r.config.endpoint)
	require.NoError(r, err)
	twins := []fabric.Peer{r.insert(share(r, 0, twin.Name())), r.insert(share(r, 1, twin.Name()))}
	endpoints := []fabric.Endpoint{r.ep, twin}
	handles := [][]fabric.Peer{r.peers, twins}
	for from := range uint64(2) {
		bufs := [][]byte{make([]byte, large), make([]byte, large)}
		r.on(1, func() {
			for to, ep := range endpoints {
				r.post(func() error { return ep.Recv(bufs[to], fabric.RecvOp{Context: uint64(to)}) })
			}
		})
		for _, to := range []uint64{1, 0} {
			if r.id == 0 {
				r.post(func() error { return endpoints[from].Send(pattern(to, large), fabric.SendOp{To: handles[to][1]}) })
				r.ok(fabric.OpSend, 0)
			} else {
				require.Equal(r, handles[from][0], r.ok(fabric.OpRecv, to).Peer)
				r.holds(bufs[to], to)
			}
		}
	}
	// One goroutine drives both ends here, through the one queue.
	r.post(func() error { return twin.Send(pattern(3, large), fabric.SendOp{To: r.peers[r.id], Tag: 3}) })
	r.expect(twins[r.id], 3, large)
	r.ok(fabric.OpSend, 0)
	r.meet()
	require.NoError(r, twin.Close())
	r.greet()
}
