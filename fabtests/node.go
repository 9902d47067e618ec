package fabtests

import (
	"cmp"
	"context"
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// settings are all that it takes to open a node.
type settings struct {
	domain   fabric.DomainConfig
	cq       fabric.CQConfig
	endpoint fabric.EndpointConfig
}

// A node is an endpoint with a domain, queue and vector of its own. Its methods
// fail the case when a call does. They are for one goroutine at a time.
type node struct {
	r      *rank
	dom    fabric.Domain
	cq     fabric.CQ
	av     fabric.AddressVector
	ep     fabric.Endpoint
	config settings

	got    []fabric.Completion // read from the queue, and not yet expected
	batch  [32]fabric.Completion
	closed bool
	lossy  bool // something that it sent may be undeliverable at Close
}

// settings applies the variant, and then the case's own changes.
func (r *rank) settings(tune func(*settings)) settings {
	s := settings{domain: r.info.Config, cq: fabric.CQConfig{ManualProgress: r.manual, SingleGoroutine: r.single}}
	if r.job.Slowdown > 1 {
		s.domain.Linger = cmp.Or(s.domain.Linger, r.limit(5*time.Second))
		s.domain.ConnectTimeout = cmp.Or(s.domain.ConnectTimeout, r.limit(10*time.Second))
	}
	if r.minimum {
		queue := max(r.spec.queue, 1)
		s.domain.UnexpectedBytes, s.cq.Size = 1, queue
		s.endpoint = fabric.EndpointConfig{SendQueue: queue, RecvQueue: queue, TriggerQueue: queue, EagerLimit: 1, Window: 1, Depth: 1, Announcements: 1}
	}
	for _, f := range []func(*settings){r.spec.tune, tune} {
		if f != nil {
			f(&s)
		}
	}
	return s
}

func (r *rank) tryOpen(tune func(*settings)) (*node, error) {
	n := &node{r: r, config: r.settings(tune)}
	info := r.info
	info.Config = n.config.domain
	var err error
	if n.dom, err = info.Open(); err != nil {
		return nil, err
	}
	if n.cq, err = n.dom.OpenCQ(n.config.cq); err == nil {
		n.av, err = n.dom.OpenAddressVector()
	}
	if err == nil {
		n.config.endpoint.CQ, n.config.endpoint.Addresses = n.cq, n.av
		n.ep, err = n.dom.OpenEndpoint(n.config.endpoint)
	}
	if err != nil {
		return nil, errors.Join(err, n.dom.Close())
	}
	return n, nil
}

// open opens a node that is closed, at the latest, when the rank ends.
func (r *rank) open(tune func(*settings)) *node {
	n, err := r.tryOpen(tune)
	require.NoError(r, err)
	r.cleanup(n.abandon)
	return n
}

func (n *node) abandon() {
	if !n.closed {
		n.closed = true
		_ = n.dom.Close() // a case that cares has called shut
	}
}

// shut closes the whole domain.
func (n *node) shut() {
	n.closed = true
	if err := n.dom.Close(); !n.lossy {
		require.NoError(n.r, err, "closing the domain")
	}
}

func (n *node) insert(name fabric.Name) fabric.Peer {
	p, err := n.av.Insert(name)
	require.NoError(n.r, err)
	require.NotEqual(n.r, fabric.AnyPeer, p)
	return p
}

// poll makes progress once, and reports whether that gave completions.
func (n *node) poll() bool {
	k, err := n.cq.Read(n.batch[:])
	require.NoError(n.r, err)
	n.got = append(n.got, n.batch[:k]...)
	return k > 0
}

// wait blocks for more completions, or returns false when ctx ends.
func (n *node) wait(ctx context.Context) bool {
	k, err := n.cq.Wait(ctx, n.batch[:])
	if err != nil && errors.Is(err, ctx.Err()) {
		return false
	}
	require.NoError(n.r, err)
	require.NotZero(n.r, k, "Wait returned with neither a completion nor an error")
	n.got = append(n.got, n.batch[:k]...)
	return true
}

// collect makes progress until ctx ends.
func (n *node) collect(ctx context.Context) {
	for n.wait(ctx) && ctx.Err() == nil {
		continue
	}
}

// until makes progress until done, which no completion need announce.
func (n *node) until(what string, done func() bool) {
	for tries := 0; !done(); tries++ {
		require.NoError(n.r, n.r.ctx.Err(), "waiting for %s", what)
		if n.poll() {
			tries = 0
		} else if tries < 4 {
			runtime.Gosched()
		} else {
			ctx, cancel := context.WithTimeout(n.r.ctx, time.Duration(min(tries, 50))*20*time.Microsecond)
			n.wait(ctx)
			cancel()
		}
	}
}

// accepted reports whether a post was accepted, and fails unless it otherwise
// met back-pressure.
func (r *rank) accepted(err error) bool {
	if err == fabric.ErrAgain { //nolint:errorlint // it is never wrapped
		return false
	}
	require.NoError(r, err)
	return true
}

// post repeats a post until it is accepted.
func (n *node) post(try func() error) {
	n.until("room to post", func() bool { return n.r.accepted(try()) })
}

func (n *node) send(buf []byte, op fabric.SendOp) { n.post(func() error { return n.ep.Send(buf, op) }) }
func (n *node) recv(buf []byte, op fabric.RecvOp) { n.post(func() error { return n.ep.Recv(buf, op) }) }
func (n *node) read(buf []byte, op fabric.RMAOp)  { n.post(func() error { return n.ep.Read(buf, op) }) }
func (n *node) write(buf []byte, op fabric.RMAOp) {
	n.post(func() error { return n.ep.Write(buf, op) })
}

func (n *node) atomic(operand []byte, op fabric.AtomicOp) {
	n.post(func() error { return n.ep.Atomic(operand, op) })
}

// take waits for the earliest completion of one kind and context.
func (n *node) take(op fabric.Op, context uint64) fabric.Completion {
	for from := 0; ; {
		i := slices.IndexFunc(n.got[from:], func(c fabric.Completion) bool { return c.Op == op && c.Context == context })
		if i >= 0 {
			c := n.got[from+i]
			copy(n.got[1:], n.got[:from+i]) // it is mostly near the front
			n.got = n.got[1:]
			return c
		}
		from = len(n.got)
		if n.r.ctx.Err() != nil || !n.wait(n.r.ctx) {
			require.Failf(n.r, "a completion never came", "want %v with context %d; have %+v", op, context, n.got[:min(from, 4)])
		}
	}
}

// next waits for the earliest completion of any kind.
func (n *node) next() fabric.Completion {
	if len(n.got) == 0 {
		require.True(n.r, n.wait(n.r.ctx), "no completion came")
	}
	c := n.got[0]
	n.got = n.got[1:]
	return c
}

// ok is take, for an operation that must succeed.
func (n *node) ok(op fabric.Op, context uint64) fabric.Completion {
	c := n.take(op, context)
	require.NoError(n.r, c.Err, "%v with context %d", op, context)
	return c
}

// fails is take, for an operation that must end in one kind of error.
func (n *node) fails(op fabric.Op, context uint64, want error) fabric.Completion {
	c := n.take(op, context)
	require.ErrorIs(n.r, c.Err, want, "%v with context %d", op, context)
	require.ErrorAs(n.r, c.Err, new(*fabric.OpError))
	return c
}

// quiet requires that no completion is left over.
func (n *node) quiet() {
	n.poll()
	require.Empty(n.r, n.got[:min(len(n.got), 4)], "completions that nothing accounts for")
}

// staysQuiet is quiet, after a moment of progress.
func (n *node) staysQuiet() {
	n.collect(n.r.within(n.r.moment()))
	n.quiet()
}

// oneShot is the context of the operations that a helper posts and awaits.
const oneShot = 1 << 62

// give sends one message whose content follows from its tag, and waits for the
// completion.
func (n *node) give(to fabric.Peer, tag uint64, size int) {
	n.send(pattern(tag, size), fabric.SendOp{To: to, Tag: tag, Context: oneShot})
	n.ok(fabric.OpSend, oneShot)
}

// expect receives what give sent, and returns the sender.
func (n *node) expect(from fabric.Peer, tag uint64, size int) fabric.Peer {
	buf := make([]byte, size)
	n.recv(buf, fabric.RecvOp{From: from, Tag: tag, Context: oneShot})
	c := n.ok(fabric.OpRecv, oneShot)
	require.Equal(n.r, size, c.Len)
	require.Equal(n.r, tag, c.Tag)
	if from != fabric.AnyPeer {
		require.Equal(n.r, from, c.Peer)
	}
	n.r.holds(buf, tag)
	return c.Peer
}

// greet passes a message each way between rank 0 and every other rank, which
// makes the links or shows that they still work.
func (r *rank) greet() {
	const tag = 0x6772656574
	r.both(func() {
		for id, p := range r.peers {
			if id != 0 && !r.gone[id] {
				r.give(p, tag, 1)
				r.expect(p, tag, 1)
			}
		}
	}, func() {
		r.expect(r.other, tag, 1)
		r.give(r.other, tag, 1)
	})
}

// arrival waits until Peek finds a message.
func (n *node) arrival(op fabric.RecvOp) (m fabric.Message) {
	n.until("a message to peek at", func() bool {
		var found bool
		var err error
		m, found, err = n.ep.Peek(op)
		require.NoError(n.r, err)
		return found
	})
	return m
}
