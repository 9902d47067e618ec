package fabtests

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func domainCases() []*spec {
	return needing(fabric.DomainObjects|fabric.RMA|fabric.Atomics|fabric.Counters, []*spec{
		{name: "domain/region", guarantee: remoteAccess, variants: mixed, queue: 2, body: domainRegion,
			checks: "one handle reaches a domain's region through each endpoint, on any queue, and outlasts an endpoint"},
		{name: "domain/region-counter", guarantee: progress, variants: everyWay, body: domainRegionCounter,
			checks: "a wait on the counter of a domain's region serves accesses through every queue"},
		{name: "domain/atomics", guarantee: remoteAccess, variants: mixed, ranks: 3, body: domainAtomics,
			checks: "atomics that come through endpoints on different queues are atomic to each other"},
		{name: "domain/revoke", guarantee: remoteAccess, variants: mixed, body: domainRevoke,
			checks: "closing a domain's region stops the transfers on every endpoint before Close returns"},
		{name: "domain/counter", guarantee: progress, variants: everyWay, body: domainCounter,
			checks: "a domain's counter counts for endpoints on several queues, makes progress on each, and closes with the domain"},
		{name: "domain/take-errors", guarantee: once, variants: mixed, body: takeErrors,
			checks: "TakeErrors reads and clears the errors of any counter, so that a bad write does not spoil later waits"},
		{name: "domain/misuse", guarantee: once, variants: onlyLocal, ranks: 1, body: domainMisuse,
			checks: "a counter of another domain, or an endpoint's on a domain's region, is refused, as is a closed domain"},
	})
}

// sibling opens one more endpoint in the rank's domain, on the same address vector.
// Without a queue of its own, its completions come to the rank's node.
func (r *rank) sibling(ownQueue bool) *node {
	n := &node{r: r, dom: r.dom, cq: r.cq, av: r.av, config: r.config}
	var err error
	if ownQueue {
		n.cq, err = r.dom.OpenCQ(r.config.cq)
		require.NoError(r, err)
		n.config.endpoint.CQ = n.cq
		r.siblings = append(r.siblings, n)
	}
	n.ep, err = r.dom.OpenEndpoint(n.config.endpoint)
	require.NoError(r, err)
	return n
}

// openSiblings has rank 1 open two endpoints: the first on the rank's queue, and the
// second on another. It returns them there, and their handles on every rank.
func (r *rank) openSiblings() (nodes [2]*node, peers [2]fabric.Peer) {
	for i := range nodes {
		var name fabric.Name
		if r.id == 1 {
			nodes[i] = r.sibling(i == 1)
			name = nodes[i].ep.Name()
		}
		peers[i] = r.insert(share(r, 1, name))
	}
	return nodes, peers
}

func (n *node) domainCounter() fabric.Counter {
	c, err := n.dom.OpenCounter()
	n.r.supported("Domain.OpenCounter", err)
	return c
}

// exposeInDomain is exposeMemory, for a region of the domain.
func (r *rank) exposeInDomain(memory []byte, config fabric.RegionConfig) target {
	t := target{peer: r.peers[1]}
	if r.id == 1 {
		region, err := r.dom.Register(memory, config)
		r.supported("Domain.Register", err)
		t.memory, t.region, t.handle = memory, region, region.Handle()
	}
	t.handle = share(r, 1, t.handle)
	return t
}

// through returns the target as reached through another endpoint.
func (t target) through(peer fabric.Peer) target {
	t.peer = peer
	return t
}

// regionSize is small, because a provider may serve a domain's region without its device.
const regionSize = 8 * kib

func domainRegion(r *rank) {
	t := r.exposeInDomain(mark(r.mapped(regionSize)), fabric.RegionConfig{Access: allRights, Context: 9})
	nodes, peers := r.openSiblings() // which are younger than the region
	use := func(peer fabric.Peer, queue *node, seed uint64) {
		r.on(0, func() {
			op, buf := t.through(peer).flagged(0, fabric.WithData), make([]byte, regionSize)
			op.Data = seed
			r.put(pattern(seed, regionSize), op)
			r.get(buf, t.through(peer).at(0))
			r.holds(buf, seed)
			r.denied(t.through(peer), regionSize, allRights, fabric.ErrOutOfRange)
		})
		r.on(1, func() {
			c := queue.ok(fabric.OpRemoteWrite, 9)
			require.Equal(r, []uint64{seed, uint64(r.other)}, []uint64{c.Data, uint64(c.Peer)})
			r.holds(t.memory, seed)
		})
	}
	use(t.peer, r.node, 1)
	use(peers[0], r.node, 2)
	use(peers[1], nodes[1], 3)

	own := r.expose(8, fabric.RegionConfig{Access: allRights}).altered(func(p *fabric.HandleParts) { p.Device = "" })
	r.on(0, func() { r.denied(own.through(peers[0]), 0, allRights, fabric.ErrBadKey) })

	r.on(1, func() { require.NoError(r, errors.Join(r.ep.Close(), nodes[0].ep.Close())) })
	use(peers[1], nodes[1], 4)
}

func domainRegionCounter(r *rank) {
	c := r.domainCounter()
	t := r.exposeInDomain(r.mapped(regionSize), fabric.RegionConfig{Access: allRights, Counter: c})
	_, peers := r.openSiblings()
	r.both(func() {
		for _, peer := range []fabric.Peer{peers[1], peers[0], peers[1], t.peer} {
			require.NoError(r, errors.Join(r.attempt(t.through(peer), 0, allRights)...))
		}
		r.put(pattern(2, regionSize), t.through(peers[1]).at(0))
	}, func() {
		require.NoError(r, c.Wait(r.ctx, 13))
		r.holds(t.memory, 2)
		r.counts(c, 13, 0)
	})
}

func domainAtomics(r *rank) {
	count := r.count(1000, 100000)
	t := r.exposeInDomain(r.mapped(8), fabric.RegionConfig{Access: allRights})
	_, peers := r.openSiblings()
	if r.id != 1 {
		tell(r, 1, r.addOnes(t.through(peers[r.id/2]), count))
		return
	}
	fetched := slices.Concat(hear[[]uint64](r, 0), hear[[]uint64](r, 2))
	slices.Sort(fetched)
	for i, v := range fetched {
		require.Equal(r, uint64(i), v, "an update was lost or repeated")
	}
}

func domainRevoke(r *rank) {
	size := r.bulk(256 * kib)
	memory := r.mapped(size)
	t := r.exposeInDomain(memory, fabric.RegionConfig{Access: allRights})
	_, peers := r.openSiblings()
	r.on(0, func() { // makes the links
		for _, peer := range peers {
			r.put(make([]byte, 8), t.through(peer).at(0))
		}
	})
	r.both(func() {
		zeros := make([]byte, size)
		for first, failed := true, false; !failed; first = false {
			r.read(memory, t.through(peers[0]).at(0))
			if r.write(zeros, t.through(peers[1]).at(0)); first {
				tell(r, 1, true)
			}
			for _, kind := range []fabric.Op{fabric.OpRead, fabric.OpWrite} {
				if err := r.take(kind, 0).Err; err != nil {
					require.ErrorIs(r, err, fabric.ErrBadKey)
					failed = true
				}
			}
			require.Equal(r, -1, bytes.IndexByte(memory, marker), "a read got bytes from after Close")
		}
	}, func() {
		hear[bool](r, 0)
		r.collectAll(r.within(r.moment() / 4))
		require.NoError(r, t.region.Close())
		mark(memory)
	})
	r.on(0, func() {
		for _, peer := range []fabric.Peer{t.peer, peers[0], peers[1]} {
			r.denied(t.through(peer), 0, allRights, fabric.ErrBadKey)
		}
	})
	r.on(1, func() { r.untouched(memory) })
}

func domainCounter(r *rank) {
	c := r.domainCounter()
	nodes, peers := r.openSiblings()
	t := r.expose(8, fabric.RegionConfig{Access: readWrite, Counter: c})
	r.both(func() {
		for i, peer := range []fabric.Peer{peers[1], peers[0], r.other} {
			r.give(peer, 1, large)
			r.expect(peer, uint64(i), large)
		}
		r.put(pattern(1, 8), t.at(0))
	}, func() {
		for i, n := range []*node{nodes[1], nodes[0], r.node} {
			buf := make([]byte, large)
			require.NoError(r, n.ep.Recv(buf, fabric.RecvOp{Tag: 1, Counter: c}))
			require.NoError(r, n.ep.Send(pattern(uint64(i), large), fabric.SendOp{To: r.other, Tag: uint64(i), Counter: c}))
			require.NoError(r, c.Wait(r.ctx, uint64(2*i+2)))
			r.holds(buf, 1)
		}
		require.NoError(r, c.Wait(r.ctx, 7))
		r.counts(c, 7, 0)
	})
	if r.id == 0 || r.single {
		r.meet()
		return
	}
	r.whileAsleep(func() { require.NoError(r, c.Wait(r.ctx, 8)) }, func() {
		require.NoError(r, nodes[1].ep.Close())
		c.Add(1)
	})
	r.meet()
	r.whileAsleep(func() { require.ErrorIs(r, c.Wait(r.ctx, 9), fabric.ErrClosed) }, r.shut)
}

func takeErrors(r *rank) {
	for _, c := range []fabric.Counter{r.counter(), r.domainCounter()} {
		n, latest := c.TakeErrors()
		r.supported("TakeErrors", latest)
		require.Zero(r, n)
		// It counts rank 0's writes there, and their arrival at rank 1.
		t := r.expose(8, fabric.RegionConfig{Access: fabric.RemoteWrite, Counter: c})
		write := func(seed uint64, offset int) {
			op := t.at(offset)
			op.Counter = c
			r.write(pattern(seed, 8), op)
		}
		r.on(0, func() {
			write(1, 0)
			require.NoError(r, c.Wait(r.ctx, 1))
			op := t.at(0)
			op.Counter = c
			r.read(make([]byte, 8), op)
			r.fails(fabric.OpRead, 0, fabric.ErrNoRight)
			write(2, 8)
			r.fails(fabric.OpWrite, 0, fabric.ErrOutOfRange)
		})
		require.ErrorIs(r, c.Wait(r.ctx, 3), fabric.ErrOutOfRange)
		n, latest = c.TakeErrors()
		require.EqualValues(r, 2, n)
		require.ErrorIs(r, latest, fabric.ErrOutOfRange)
		r.counts(c, 1, 0)
		n, latest = c.TakeErrors()
		require.Zero(r, n)
		require.NoError(r, latest)
		require.ErrorIs(r, c.Wait(r.within(r.moment()), 2), context.DeadlineExceeded, "a threshold counted errors that were taken")
		r.meet()

		r.on(0, func() { write(3, 0) })
		require.NoError(r, c.Wait(r.ctx, 2))
		r.counts(c, 2, 0)
		r.on(1, func() { r.holds(t.memory, 3) })
	}
}

func domainMisuse(r *rank) {
	buf, foreign := r.mapped(8), r.open(nil).domainCounter()
	local, err := r.dom.Register(buf, fabric.RegionConfig{})
	r.supported("Domain.Register", err)
	require.True(r, local.Handle() == fabric.Handle{}, "a local region has a handle")
	register := func(config fabric.RegionConfig) error { return errorOf(r.dom.Register(buf, config)) }
	r.allFail(fabric.ErrInvalid, map[string]error{
		"an endpoint's counter":                  register(fabric.RegionConfig{Access: readWrite, Counter: r.counter()}),
		"another domain's counter":               register(fabric.RegionConfig{Access: readWrite, Counter: foreign}),
		"the same, on the region of an endpoint": errorOf(r.ep.Register(buf, fabric.RegionConfig{Access: readWrite, Counter: foreign})),
		"the same, on a post":                    r.ep.Recv(buf, fabric.RecvOp{Counter: foreign}),
		"an unknown right":                       register(fabric.RegionConfig{Access: 1 << 7}),
	})
	require.Error(r, register(fabric.RegionConfig{Access: fabric.RemoteAtomic | fabric.RemoteDeviceAtomic}))
	r.shut()
	r.allFail(fabric.ErrClosed, map[string]error{"Register": register(fabric.RegionConfig{}), "OpenCounter": errorOf(r.dom.OpenCounter())})
	if err := local.Close(); err != nil {
		require.ErrorIs(r, err, fabric.ErrClosed)
	}
}
