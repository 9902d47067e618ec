package fabtests

import (
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// In these cases rank 1 listens.

func connectedCases() []*spec {
	specs := []*spec{
		{name: "connected/operations", guarantee: once, variants: everyWay, needs: fabric.RMA | fabric.Atomics, body: connectedOperations,
			checks: "a connection passes private data both ways, holds posts until it is accepted, and has every operation"},
		{name: "connected/reject", guarantee: admission, variants: everyWay, body: rejectConnection,
			checks: "a rejected dialer gets the listener's private data, its posts fail, and nothing of it arrives"},
		{name: "connected/shutdown", guarantee: brokenLink, variants: everyWay, queue: 2, body: shutDownConnection,
			checks: "the end of a connection fails its operations on both sides, spares a second one, and nothing dials again"},
		{name: "connected/backlog", guarantee: bounded, variants: everyWay, body: connectionBacklog,
			checks: "requests beyond the backlog are refused by name, and one whose dialer has left cannot be accepted"},
		{name: "connected/descriptor", guarantee: oneDescriptor, variants: mixed, body: connectionEvents,
			checks: "each event of a connection wakes one who sleeps on the descriptor"},
		{name: "connected/lost-peer", guarantee: lostPeer, variants: acrossProcs, body: connectionLosesPeer,
			checks: "a listener's death ends its connections, and the requests that it had not answered"},
		{name: "connected/close", guarantee: closing, variants: mixed, body: closeWithConnections,
			checks: "Close delivers what was sent, and ends connections and requests on both sides"},
		{name: "connected/admission", guarantee: admission, variants: mixed, body: connectionAdmission,
			checks: "a wrong secret raises no request, and an endpoint of the other kind is refused with the reason"},
		{name: "connected/misuse", guarantee: once, variants: oneRank, ranks: 1, body: connectionMisuse,
			checks: "wrong calls are refused, and an endpoint can connect to itself"},
		{name: "connected/cost", guarantee: bounded, variants: []variant{procs, single}, body: connectionsAllocateNothing,
			checks: "a message over a connection allocates nothing"},
	}
	for _, s := range specs {
		s.tune = func(s *settings) { s.endpoint.Connected, s.endpoint.Backlog = true, 2 }
	}
	return needing(fabric.Connected, specs)
}

func (n *node) connect(listener fabric.Peer, private []byte) (conn fabric.Peer) {
	n.post(func() (err error) {
		conn, err = n.ep.Connect(listener, private)
		return err
	})
	return conn
}

// event waits for the next event of one kind, which must be for conn, and have this error or none.
func (n *node) event(op fabric.Op, conn fabric.Peer, want error) fabric.Completion {
	c := n.take(op, 0)
	require.Equal(n.r, conn, c.Peer)
	require.ErrorIs(n.r, c.Err, want)
	return c
}

func (n *node) requested() fabric.Peer { return n.ok(fabric.OpConnectRequest, 0).Peer }

func (n *node) hasPrivate(c fabric.Completion, want []byte) {
	private, err := n.ep.PrivateData(c.Peer)
	require.NoError(n.r, err)
	require.Equal(n.r, string(want), string(private))
	require.Equal(n.r, len(want), c.Len)
}

// connection makes one between the two ranks.
func (r *rank) connection() (conn fabric.Peer) {
	if r.id == 0 {
		conn = r.connect(r.other, nil)
	} else {
		conn = r.requested()
		require.NoError(r, r.ep.Accept(conn, nil))
	}
	r.event(fabric.OpConnect, conn, nil)
	return conn
}

// hangUp has rank 0 end a connection, and both ranks free it.
func (r *rank) hangUp(conn fabric.Peer) {
	r.meet()
	r.both(func() {
		require.NoError(r, r.ep.Shutdown(conn))
		r.event(fabric.OpShutdown, conn, nil)
	}, func() {
		r.event(fabric.OpShutdown, conn, fabric.ErrPeerLost)
		require.NoError(r, r.ep.Shutdown(conn))
	})
}

func connectedOperations(r *rank) {
	t := r.expose(large, fabric.RegionConfig{Access: allRights})
	request, answer := pattern(1, r.info.Limits.PrivateData), pattern(2, r.info.Limits.PrivateData)
	var conn fabric.Peer
	r.both(func() {
		conn = r.connect(r.other, request)
		r.give(conn, 1, 8)
		r.hasPrivate(r.event(fabric.OpConnect, conn, nil), answer)
		r.expect(conn, 2, large)
		t.peer = conn
		back := make([]byte, large)
		r.put(pattern(3, large), t.at(0))
		r.atomic(make([]byte, 8), t.atomic(fabric.AtomicAdd, fabric.Uint64))
		r.ok(fabric.OpAtomic, 0)
		r.get(back, t.at(0))
		r.holds(back, 3)
	}, func() {
		c := r.ok(fabric.OpConnectRequest, 0)
		r.hasPrivate(c, request)
		conn = c.Peer
		require.Equal(r, fabric.LinkConnecting, r.link(conn).State)
		require.NotEmpty(r, r.link(conn).Path)
		if r.info.Config.Encrypt && r.link(conn).Path != "shm" {
			require.NotNil(r, r.link(conn).TLS, "the request came in the clear")
		}
		r.recv(make([]byte, 8), fabric.RecvOp{From: conn, Tag: 1})
		r.staysQuiet()
		require.NoError(r, r.ep.Accept(conn, answer))
		r.event(fabric.OpConnect, conn, nil)
		require.Equal(r, conn, r.ok(fabric.OpRecv, 0).Peer)
		r.give(conn, 2, large)
	})
	r.hangUp(conn)
}

func rejectConnection(r *rank) {
	why := []byte("not today")
	r.both(func() {
		conn := r.connect(r.other, nil)
		r.send(nil, fabric.SendOp{To: conn})
		r.hasPrivate(r.event(fabric.OpConnect, conn, fabric.ErrRejected), why)
		r.fails(fabric.OpSend, 0, fabric.ErrRejected)
		require.NoError(r, r.ep.Shutdown(conn))
	}, func() {
		conn := r.requested()
		require.NoError(r, r.ep.Reject(conn, why))
		require.ErrorIs(r, r.ep.Accept(conn, nil), fabric.ErrBadPeer)
	})
	r.staysQuiet()
	require.Zero(r, r.ep.Stats().LinksMade)
}

func shutDownConnection(r *rank) {
	first, second := r.connection(), r.connection()
	require.NotEqual(r, first, second)
	r.recv(nil, fabric.RecvOp{From: first, Tag: 9})
	r.meet()
	r.both(func() {
		r.give(first, 1, 1)
		require.NoError(r, r.ep.Shutdown(first))
		require.Equal(r, fabric.OpRecv, r.next().Op, "operations end ahead of the event")
		r.event(fabric.OpShutdown, first, nil)
		require.ErrorIs(r, r.ep.Send(nil, fabric.SendOp{To: first}), fabric.ErrBadPeer)
		r.give(second, 2, 8)
	}, func() {
		r.event(fabric.OpShutdown, first, fabric.ErrPeerLost)
		r.lost(fabric.OpRecv, 0, first)
		r.expect(first, 1, 1)
		for range 2 {
			r.send(nil, fabric.SendOp{To: first})
			r.lost(fabric.OpSend, 0, first)
			r.recv(nil, fabric.RecvOp{From: first})
			r.lost(fabric.OpRecv, 0, first)
		}
		require.NoError(r, r.ep.Shutdown(first))
		r.expect(second, 2, 8)
	})
	r.hangUp(second)
	r.staysQuiet()
	require.EqualValues(r, 2, r.ep.Stats().LinksMade)
	require.Len(r, r.ep.PeerStats(), 1, "a freed connection keeps no entry")
}

// ask makes a request that rank 1 leaves unanswered.
func (r *rank) ask() (conn fabric.Peer) {
	r.both(func() { conn = r.connect(r.other, nil) }, func() { conn = r.requested() })
	return conn
}

func connectionBacklog(r *rank) {
	withdrawn, waiting := r.ask(), r.ask()
	r.both(func() {
		require.NoError(r, r.ep.Shutdown(withdrawn))
		r.event(fabric.OpConnect, withdrawn, fabric.ErrPeerLost)
	}, func() { r.awaitLinkDown(withdrawn) })
	r.on(0, func() {
		c := r.event(fabric.OpConnect, r.connect(r.other, nil), fabric.ErrNotAdmitted)
		require.ErrorContains(r, c.Err, "backlog")
	})
	r.on(1, func() {
		require.NoError(r, r.ep.Accept(withdrawn, nil))
		r.event(fabric.OpConnect, withdrawn, fabric.ErrPeerLost)
	})
	r.hangUp(r.connection())
	r.both(func() { r.event(fabric.OpConnect, waiting, fabric.ErrRejected) }, func() { require.NoError(r, r.ep.Shutdown(waiting)) })
}

func connectionEvents(r *rank) {
	woken := func(op fabric.Op) fabric.Peer {
		r.sleep(true)
		c := r.next()
		require.Equal(r, op, c.Op)
		return c.Peer
	}
	var conn fabric.Peer
	r.both(func() {
		conn = r.connect(r.other, nil)
		woken(fabric.OpConnect)
	}, func() {
		require.NoError(r, r.ep.Accept(woken(fabric.OpConnectRequest), nil))
		woken(fabric.OpConnect)
	})
	r.on(0, func() { require.NoError(r, r.ep.Shutdown(conn)) })
	woken(fabric.OpShutdown)
}

func connectionLosesPeer(r *rank) {
	conn, waiting := r.connection(), r.ask()
	if r.id == 1 {
		r.awaitDeath()
	}
	r.recv(nil, fabric.RecvOp{From: conn})
	r.kill(1)
	r.lost(fabric.OpRecv, 0, conn)
	r.event(fabric.OpShutdown, conn, fabric.ErrPeerLost)
	r.event(fabric.OpConnect, waiting, fabric.ErrPeerLost)
	r.event(fabric.OpConnect, r.connect(r.other, nil), fabric.ErrPeerLost)
}

func closeWithConnections(r *rank) {
	conn, waiting := r.connection(), r.ask()
	r.both(func() {
		r.expect(conn, 1, 1)
		r.event(fabric.OpShutdown, conn, fabric.ErrPeerClosed)
		r.event(fabric.OpConnect, waiting, fabric.ErrPeerClosed)
	}, func() {
		r.send(pattern(1, 1), fabric.SendOp{To: conn, Tag: 1, Flags: fabric.Inject})
		require.NoError(r, r.ep.Close())
		r.event(fabric.OpShutdown, conn, fabric.ErrClosed)
		require.ErrorIs(r, r.ep.Accept(waiting, nil), fabric.ErrClosed)
	})
}

func connectionAdmission(r *rank) {
	listener := r.node
	r.on(0, func() {
		r.event(fabric.OpConnect, r.connect(r.insert(r.otherSecret(r.names[1])), nil), fabric.ErrNotAdmitted)
		r.node = r.open(func(s *settings) { s.endpoint.Connected = false })
		r.send(nil, fabric.SendOp{To: r.insert(r.names[1])})
		require.ErrorContains(r, r.fails(fabric.OpSend, 0, fabric.ErrNotAdmitted).Err, "only by Connect")
		_, err := r.ep.Connect(r.insert(r.names[1]), nil)
		require.ErrorIs(r, err, fabric.ErrInvalid)
	})
	ordinary := share(r, 0, r.ep.Name())
	r.on(1, func() {
		c := r.event(fabric.OpConnect, r.connect(r.insert(ordinary), nil), fabric.ErrNotAdmitted)
		require.ErrorContains(r, c.Err, "takes no connections")
	})
	r.node = listener
}

func connectionMisuse(r *rank) {
	self, tooLong := r.peers[0], make([]byte, r.info.Limits.PrivateData+1)
	_, err := r.ep.Connect(self, tooLong)
	require.ErrorIs(r, err, fabric.ErrInvalid)
	_, err = r.ep.Connect(self+9, nil)
	require.ErrorIs(r, err, fabric.ErrBadPeer)
	require.ErrorIs(r, r.ep.Shutdown(self), fabric.ErrInvalid)
	r.send(nil, fabric.SendOp{To: r.insert(r.deadName())})
	r.fails(fabric.OpSend, 0, fabric.ErrInvalid)

	out, in := r.connect(self, nil), r.requested()
	_, err = r.ep.Connect(in, nil)
	require.ErrorIs(r, err, fabric.ErrInvalid)
	require.ErrorIs(r, r.ep.Accept(out, nil), fabric.ErrInvalid)
	require.ErrorIs(r, r.ep.Accept(in, tooLong), fabric.ErrInvalid)
	require.ErrorIs(r, r.av.Remove(in), fabric.ErrBadPeer)
	require.NoError(r, r.ep.Accept(in, nil))
	require.ErrorIs(r, r.ep.Reject(in, nil), fabric.ErrInvalid)
	r.event(fabric.OpConnect, in, nil)
	r.event(fabric.OpConnect, out, nil)
	r.give(out, 1, 1)
	r.expect(in, 1, 1)
}

func connectionsAllocateNothing(r *rank) {
	r.other = r.connection()
	messagesAllocateNothing(r)
	r.hangUp(r.other)
}
