package fabtests

import (
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func misuseCases() []*spec {
	const all = fabric.Messages | fabric.RMA | fabric.Atomics | fabric.Counters | fabric.MultiRecv
	return []*spec{
		{name: "misuse/closed", guarantee: closing, variants: oneRank, ranks: 1, needs: all, body: closedObjects,
			checks: "a call on a closed object is an error, and an object in use refuses to close"},
		{name: "misuse/arguments", guarantee: once, variants: mixed, needs: all, body: badArguments,
			checks: "a post with a wrong argument is refused with ErrInvalid, and does nothing"},
		{name: "misuse/config", guarantee: once, variants: onlyLocal, ranks: 1, needs: all, body: badConfigs,
			checks: "a wrong setting, or an object of another domain, is refused with ErrInvalid"},
	}
}

// errorOf drops a call's result.
func errorOf[T any](_ T, err error) error { return err }

func (r *rank) allFail(want error, calls map[string]error) {
	for call, err := range calls {
		require.ErrorIs(r, err, want, call)
	}
}

func ignore(fabric.Completion) {}

func closedObjects(r *rank) {
	self, buf := r.peers[0], make([]byte, 8)
	counter, ch := r.counter(), r.channel(1)
	region, err := r.ep.Register(r.mapped(8), fabric.RegionConfig{Access: readWrite | fabric.RemoteAtomic})
	require.NoError(r, err)
	t := target{peer: self, handle: region.Handle()}
	r.allFail(fabric.ErrBusy, map[string]error{"CQ.Close": r.cq.Close(), "AddressVector.Close": r.av.Close()})
	r.recv(nil, fabric.RecvOp{})
	r.give(self, 0, 0)
	r.ok(fabric.OpRecv, 0)

	require.NoError(r, r.ep.Close())
	for _, c := range []fabric.Channel{r.ep, ch} {
		_, _, peek := c.Peek(fabric.RecvOp{})
		r.allFail(fabric.ErrClosed, map[string]error{
			"Send": c.Send(buf, fabric.SendOp{To: self}), "Recv": c.Recv(buf, fabric.RecvOp{}), "Peek": peek,
			"Read": c.Read(buf, t.at(0)), "Write": c.Write(buf, t.at(0)), "Cancel": c.Cancel(0),
			"Atomic": c.Atomic(buf, t.atomic(fabric.AtomicAdd, fabric.Uint64)), "Post": c.Post(fabric.Completion{}),
		})
	}
	r.allFail(fabric.ErrClosed, map[string]error{
		"OpenChannel": errorOf(r.ep.OpenChannel(fabric.ChannelConfig{Number: 2, Handler: ignore})),
		"OpenCounter": errorOf(r.ep.OpenCounter()), "Register": errorOf(r.ep.Register(buf, fabric.RegionConfig{})),
		"Progress": r.ep.Progress(), "Flush": r.ep.Flush(r.ctx, fabric.AnyPeer), "Disconnect": r.ep.Disconnect(self),
		"PeerInfo": errorOf(r.ep.PeerInfo(self)), "Counter.Wait": counter.Wait(r.ctx, 1),
	})
	r.quiet()

	require.NoError(r, r.cq.Close())
	require.NoError(r, r.av.Close())
	r.shut()
	r.allFail(fabric.ErrClosed, map[string]error{
		"CQ.Read": errorOf(r.cq.Read(r.batch[:])), "CQ.Wait": errorOf(r.cq.Wait(r.ctx, r.batch[:])),
		"Arm": errorOf(r.cq.Arm()), "Descriptor": errorOf(r.cq.Descriptor()),
		"Insert": errorOf(r.av.Insert(r.names[0])), "InsertAll": errorOf(r.av.InsertAll(r.names)),
		"Remove": r.av.Remove(self), "Lookup": errorOf(r.av.Lookup(self)),
		"OpenCQ": errorOf(r.dom.OpenCQ(fabric.CQConfig{})), "OpenAddressVector": errorOf(r.dom.OpenAddressVector()),
		"OpenEndpoint": errorOf(r.dom.OpenEndpoint(r.config.endpoint)),
	})
	for _, again := range []func() error{region.Close, counter.Close, ch.Close, r.ep.Close, r.cq.Close, r.av.Close, r.dom.Close} {
		if err := again(); err != nil {
			require.ErrorIs(r, err, fabric.ErrClosed)
		}
	}
}

func badArguments(r *rank) {
	t := r.expose(64, fabric.RegionConfig{Access: readWrite | fabric.RemoteAtomic})
	r.on(0, func() {
		buf, limits := make([]byte, 8), r.info.Limits
		tooMany, tooLong := make([][]byte, limits.Pieces), make([]byte, limits.InjectSize+1)
		send := func(buf []byte, op fabric.SendOp) error { op.To = r.other; return r.ep.Send(buf, op) }

		atomic := func(operand []byte, op fabric.AtomicOp) error {
			op.Peer, op.Region = t.peer, t.handle
			return r.ep.Atomic(operand, op)
		}
		add := fabric.AtomicOp{Kind: fabric.AtomicAdd, Type: fabric.Uint64}
		_, _, peek := r.ep.Peek(fabric.RecvOp{Flags: fabric.Inject})
		r.allFail(fabric.ErrInvalid, map[string]error{
			"an unknown flag":                send(buf, fabric.SendOp{Flags: 1 << 31}),
			"Multi on a send":                send(buf, fabric.SendOp{Flags: fabric.Multi}),
			"an untagged send with a tag":    send(buf, fabric.SendOp{Tag: 1, Flags: fabric.Untagged}),
			"a long inject":                  send(tooLong, fabric.SendOp{Flags: fabric.Inject}),
			"a long inject in pieces":        send(buf, fabric.SendOp{Flags: fabric.Inject, Rest: [][]byte{tooLong[8:]}}),
			"too many pieces to send":        send(buf, fabric.SendOp{Rest: tooMany}),
			"a foreign counter":              send(buf, fabric.SendOp{Counter: fabric.UnsupportedCounter{}}),
			"Inject on a receive":            r.ep.Recv(buf, fabric.RecvOp{Flags: fabric.Inject}),
			"Fence on a receive":             r.ep.Recv(buf, fabric.RecvOp{Flags: fabric.Fence}),
			"an untagged receive with a tag": r.ep.Recv(buf, fabric.RecvOp{Ignore: 1, Flags: fabric.Untagged}),
			"a tagged Multi":                 r.ep.Recv(buf, fabric.RecvOp{Flags: fabric.Multi}),
			"a negative MinFree":             r.ep.Recv(buf, fabric.RecvOp{Flags: fabric.Multi | fabric.Untagged, MinFree: -1}),
			"too many pieces to receive":     r.ep.Recv(buf, fabric.RecvOp{Rest: tooMany}),
			"Inject on a peek":               peek,
			"Inject on a read":               r.ep.Read(buf, t.flagged(0, fabric.Inject)),
			"WithData on a read":             r.ep.Read(buf, t.flagged(0, fabric.WithData)),
			"Untagged on a write":            r.ep.Write(buf, t.flagged(0, fabric.Untagged)),
			"a long injected write":          r.ep.Write(tooLong, t.flagged(0, fabric.Inject)),
			"an atomic of no kind":           atomic(buf, fabric.AtomicOp{Type: fabric.Uint64}),
			"an atomic of no type":           atomic(buf, fabric.AtomicOp{Kind: fabric.AtomicAdd}),
			"half an element":                atomic(buf[:4], add),
			"a long operand":                 atomic(make([]byte, limits.AtomicSize+8), add),
			"a short result":                 atomic(buf, fabric.AtomicOp{Kind: add.Kind, Type: add.Type, Result: buf[:4]}),
			"nothing to compare":             atomic(buf, fabric.AtomicOp{Kind: fabric.AtomicCompareSwap, Type: add.Type}),
		})
		if !r.info.Caps.Has(fabric.SendOptions) {
			require.Error(r, send(buf, fabric.SendOp{Flags: fabric.WithData}), "WithData on a send, without the capability")
		}
		require.Error(r, atomic(buf, fabric.AtomicOp{Kind: fabric.AtomicXor, Type: fabric.Float64}), "a bitwise atomic on floats")
		require.Error(r, r.ep.Send(buf, fabric.SendOp{To: fabric.AnyPeer}), "a send to any peer")
		require.Error(r, r.ep.Write(buf, fabric.RMAOp{Region: t.handle}), "a write to any peer")
		require.ErrorIs(r, r.ep.Recv(buf, fabric.RecvOp{Claimed: 12345}), fabric.ErrNotFound)
	})
	r.greet()
	r.nothingToPeek(fabric.RecvOp{Ignore: anyTag})
	r.untouched(t.memory)
}

func badConfigs(r *rank) {
	foreign := r.open(nil)
	open := func(change func(*fabric.EndpointConfig)) error {
		config := r.config.endpoint
		change(&config)
		return errorOf(r.dom.OpenEndpoint(config))
	}
	channel := func(number int, handler func(fabric.Completion)) error {
		return errorOf(r.ep.OpenChannel(fabric.ChannelConfig{Number: number, Handler: handler}))
	}
	r.allFail(fabric.ErrInvalid, map[string]error{
		"no queue":                 open(func(c *fabric.EndpointConfig) { c.CQ = nil }),
		"no vector":                open(func(c *fabric.EndpointConfig) { c.Addresses = nil }),
		"another domain's queue":   open(func(c *fabric.EndpointConfig) { c.CQ = foreign.cq }),
		"another domain's vector":  open(func(c *fabric.EndpointConfig) { c.Addresses = foreign.av }),
		"a key without Listen":     open(func(c *fabric.EndpointConfig) { c.Key = "key" }),
		"the zero name":            errorOf(r.av.Insert(fabric.Name{})),
		"a negative channel":       channel(-1, ignore),
		"a channel past the limit": channel(r.info.Limits.Channels, ignore),
		"no handler":               channel(1, nil),
		"an unknown right":         errorOf(r.ep.Register(make([]byte, 8), fabric.RegionConfig{Access: 1 << 7})),
		"another endpoint's counter": errorOf(r.ep.Register(make([]byte, 8),
			fabric.RegionConfig{Access: readWrite, Counter: foreign.counter()})),
	})
	require.Error(r, open(func(c *fabric.EndpointConfig) { c.Listen = "no port" }))
	require.Error(r, errorOf(r.ep.Register(r.mapped(8), fabric.RegionConfig{Access: fabric.RemoteAtomic | fabric.RemoteDeviceAtomic})))
}
