package fabtests

import (
	"crypto/tls"
	"net"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// These cases stay within one host and one window, where a medium has no cause to lose a datagram.

func datagramCases() []*spec {
	cases := []*spec{
		{name: "datagram/sizes", guarantee: anyBuffer, variants: everyWay, body: overDatagrams(datagramSizes),
			checks: "each size up to the limit arrives whole, with its sender, tag and data, and one byte more is refused"},
		{name: "datagram/matching", guarantee: peekClaimCancel, variants: defaultSizes, body: overDatagrams(datagramMatching),
			checks: "peeks, claims, cancels, truncation, Multi, requests and channels work as on any endpoint"},
		{name: "datagram/burst", guarantee: sent, variants: []variant{local, single, manualMin}, queue: burstLength, body: overDatagrams(datagramBurst),
			checks: "a burst of mixed sizes to two peers arrives, each message once and unchanged"},
		{name: "datagram/answer", guarantee: answerable, variants: defaultSizes, body: datagramAnswer,
			checks: "a sender that was not inserted can be answered, and an insert adopts its handle"},
		{name: "datagram/admission", guarantee: admission, variants: onlyLocal, ranks: 1, body: datagramAdmission,
			checks: "a datagram with the wrong key is dropped and counted, and keys can be changed"},
		{name: "datagram/flood", guarantee: bounded, variants: onlyLocal, ranks: 1, body: datagramFlood,
			checks: "datagrams that no receive awaits take no more than the cap, and the rest are counted"},
		{name: "datagram/refusals", guarantee: once, variants: onlyLocal, ranks: 1, body: overDatagrams(datagramRefusals),
			checks: "what needs a link is refused, and so is a datagram endpoint in a domain that demands encryption"},
		{name: "datagram/ends", guarantee: closing, variants: []variant{manualMin}, queue: 4, ranks: 1, body: datagramEnds,
			checks: "a send that has not left can be cancelled or flushed, a removal ends what names the peer, and Close sends the rest"},
		{name: "datagram/cost", guarantee: bounded, variants: []variant{single}, body: overDatagrams(datagramsAllocateNothing),
			checks: "a datagram allocates nothing"},
	}
	for _, c := range cases {
		c.bare, c.needs = true, fabric.Datagram
	}
	return append(cases, multicastCases()...)
}

// datagrams keeps the endpoint to the interface of the local host, so that no group is joined on any other.
func (r *rank) datagrams(s *settings) { s.endpoint.Datagram, s.domain.Interface = true, r.job.Host }

func overDatagrams(body func(*rank)) func(*rank) {
	return func(r *rank) {
		r.join(r.datagrams)
		body(r)
	}
}

func (r *rank) largestDatagram() int {
	info, err := fabric.Query(r.provider, fabric.Hints{Config: r.config.domain})
	require.NoError(r, err)
	require.GreaterOrEqual(r, info.Limits.DatagramSize, 128)
	return info.Limits.DatagramSize
}

func datagramSizes(r *rank) {
	limit := r.largestDatagram()
	for i, size := range []int{0, 1, 8, 127, limit / 2, limit - 1, limit} {
		tag, buf := uint64(i), marked(size+1)
		r.recv(buf, fabric.RecvOp{Ignore: ^uint64(0), Context: 1})
		r.meet()
		content := pattern(tag, size)
		r.send(content[:size/3], fabric.SendOp{To: r.other, Tag: tag, Data: ^tag, Flags: fabric.WithData, Rest: [][]byte{nil, content[size/3:]}, Context: 2})
		require.Equal(r, size, r.ok(fabric.OpSend, 2).Len)
		want := fabric.Completion{Op: fabric.OpRecv, Context: 1, Peer: r.other, Tag: tag, Data: ^tag, HasData: true, Len: size, Size: size}
		require.Equal(r, want, r.ok(fabric.OpRecv, 1))
		r.holds(buf[:size], tag)
		r.untouched(buf[size:])
	}
	require.ErrorIs(r, r.ep.Send(make([]byte, limit), fabric.SendOp{To: r.other, Rest: [][]byte{{1}}}), fabric.ErrInvalid)
	require.Zero(r, r.ep.Stats().LinksMade)
}

func datagramMatching(r *rank) {
	heard := make(chan fabric.Completion, 1)
	channel, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: 3, Handler: func(c fabric.Completion) { heard <- c }})
	require.NoError(r, err)
	r.on(1, func() {
		require.NoError(r, channel.Send(pattern(9, 9), fabric.SendOp{To: r.other, Tag: 1, Flags: fabric.Inject}))
		for tag := range uint64(3) {
			r.give(r.other, tag, 100)
			r.send(pattern(tag, 8), fabric.SendOp{To: r.other, Flags: fabric.Untagged | fabric.Inject})
		}
		r.give(r.peers[1], 2, 50) // which a receive from rank 0 must pass over
	})
	r.on(1, func() {
		r.recv(nil, fabric.RecvOp{From: r.other, Tag: 2, Context: 1})
		require.NoError(r, r.ep.Cancel(1))
		r.fails(fabric.OpRecv, 1, fabric.ErrCanceled)
		require.Equal(r, r.peers[1], r.expect(fabric.AnyPeer, 2, 50))
	})
	r.on(0, func() {
		r.give(r.peers[0], 7, 1) // so that the last sender is another
		r.expect(r.peers[0], 7, 1)
		m := r.arrival(fabric.RecvOp{Tag: 1, Flags: fabric.Claim})
		require.Equal(r, fabric.Message{From: r.other, Tag: 1, Size: 100, Ticket: m.Ticket}, m)
		r.expect(r.other, 2, 100)
		buf := make([]byte, 100)
		r.recv(buf[:10], fabric.RecvOp{Context: 1})
		require.Equal(r, 100, r.fails(fabric.OpRecv, 1, fabric.ErrTruncated).Size)
		r.holds(buf[:10], 0)

		request, err := r.ep.NewRequest()
		require.NoError(r, err)
		r.recv(buf[:30], fabric.RecvOp{Claimed: m.Ticket, Rest: [][]byte{buf[30:]}, Request: request})
		_, err = request.Wait(r.ctx)
		require.NoError(r, err)
		r.holds(buf, 1)

		r.recv(buf[:24], fabric.RecvOp{Flags: fabric.Untagged | fabric.Multi, Context: 2})
		for tag := range uint64(3) {
			r.holds(buf[r.ok(fabric.OpRecv, 2).Offset:][:8], tag)
		}
		r.ok(fabric.OpRelease, 2)

		require.NoError(r, channel.Recv(buf, fabric.RecvOp{Tag: 1}))
		r.until("the channel's message", func() bool { return len(heard) > 0 })
		r.holds(buf[:(<-heard).Len], 9)
		require.Zero(r, r.ep.Stats().QueuedBytes)
	})
}

const burstLength = 150

func datagramBurst(r *rank) {
	size := func(i int) int { return [...]int{8, 8, 8, 100, 100, 3, 0, 8}[i/5%8] }
	bufs := make([][]byte, burstLength)
	for i := range bufs {
		bufs[i] = make([]byte, size(i))
		r.recv(bufs[i], fabric.RecvOp{Tag: uint64(i), Context: uint64(i)})
	}
	r.on(1, func() {})
	r.on(0, func() {
		scratch := make([]byte, 100)
		for first := 0; first < burstLength; first += burstLength / 2 {
			for _, to := range r.peers {
				for i := first; i < first+burstLength/2; i++ {
					r.send(fill(scratch[:size(i)], uint64(i)), fabric.SendOp{To: to, Tag: uint64(i), Flags: fabric.Inject | fabric.More})
				}
			}
		}
		require.NoError(r, r.ep.Flush(r.ctx, fabric.AnyPeer))
	})
	for i, buf := range bufs {
		require.Equal(r, len(buf), r.ok(fabric.OpRecv, uint64(i)).Len)
		r.holds(buf, uint64(i))
	}
	require.Zero(r, r.ep.Stats().Unexpected)
}

func datagramAnswer(r *rank) {
	for _, listen := range [][2]bool{{false, false}, {true, false}, {false, true}, {true, true}} {
		r.node = r.open(func(s *settings) {
			if r.datagrams(s); listen[r.id] {
				s.endpoint.Listen, s.endpoint.Key = net.JoinHostPort(r.job.Host, "0"), "key"
			}
		})
		names := [2]fabric.Name{share(r, 0, r.ep.Name()), share(r, 1, r.ep.Name())}
		r.both(func() {
			stranger := r.expect(fabric.AnyPeer, 1, 10)
			r.give(stranger, 2, 20)
			r.expect(stranger, 3, 30)
			require.Equal(r, stranger, r.insert(names[1]))
		}, func() {
			server := r.insert(names[0])
			r.give(server, 1, 10)
			require.Equal(r, server, r.expect(fabric.AnyPeer, 2, 20))
			r.give(server, 3, 30)
		})
		r.meet()
	}
}

func datagramAdmission(r *rank) {
	r.node = r.open(func(s *settings) {
		r.datagrams(s)
		s.endpoint.Listen, s.endpoint.Key = net.JoinHostPort(r.job.Host, "0"), "old"
	})
	client, rejected := r.open(r.datagrams), uint64(0)
	try := func(key string, admitted bool) {
		server := client.insert(r.ep.Name().WithKey(key))
		client.give(server, 1, 8)
		if admitted {
			r.give(r.expect(fabric.AnyPeer, 1, 8), 2, 8)
			client.expect(server, 2, 8)
			return
		}
		rejected++
		r.until("the count of the rejection", func() bool { return r.ep.Stats().Rejected == rejected })
		require.Zero(r, r.ep.Stats().QueuedBytes)
	}
	try("", false)
	try("new", false)
	try("old", true)
	require.NoError(r, r.ep.SetKeys("new", "old"))
	try("new", true)
	try("old", true)
	require.NoError(r, r.ep.SetKeys("new"))
	try("old", false)
}

func datagramFlood(r *rank) {
	const limit, size, round = 32 << 10, 100, 50
	r.join(func(s *settings) {
		r.datagrams(s)
		s.domain.UnexpectedBytes = limit
	})
	total := uint64(r.count(40, 400) * round)
	for tag := range total {
		r.give(r.other, tag, size)
		if tag%round == round-1 {
			r.until("the round's arrival", func() bool { return r.ep.Stats().Unexpected == tag+1 })
			require.LessOrEqual(r, r.ep.Stats().QueuedBytes, limit)
		}
	}
	kept := total - r.ep.Stats().Dropped
	require.Less(r, kept, uint64(limit/size))
	require.NotZero(r, kept)
	for tag := total - kept; tag < total; tag++ {
		r.expect(r.other, tag, size)
	}
	require.Zero(r, r.ep.Stats().QueuedBytes)
}

func datagramRefusals(r *rank) {
	for _, flag := range []fabric.Flags{fabric.Delivered, fabric.Transmitted} {
		require.ErrorIs(r, r.ep.Send(nil, fabric.SendOp{To: r.other, Flags: flag}), fabric.ErrInvalid)
	}
	require.ErrorIs(r, r.ep.Send(nil, fabric.SendOp{To: r.other + 100}), fabric.ErrBadPeer)

	reliable := r.open(func(s *settings) { s.domain.Interface = r.job.Host })
	require.ErrorIs(r, r.ep.Send(nil, fabric.SendOp{To: r.insert(reliable.ep.Name())}), fabric.ErrInvalid)
	reliable.lossy = true
	reliable.send(nil, fabric.SendOp{To: reliable.insert(r.ep.Name()), Context: 1})
	reliable.fails(fabric.OpSend, 1, fabric.ErrPeerLost)
	if r.info.Caps.Has(fabric.RMA) {
		region, err := reliable.ep.Register(make([]byte, 8), fabric.RegionConfig{Access: fabric.RemoteWrite})
		require.NoError(r, err)
		require.ErrorIs(r, r.ep.Write(make([]byte, 8), fabric.RMAOp{Peer: r.other, Region: region.Handle()}), fabric.ErrNotSupported)
	}

	for _, demand := range []fabric.DomainConfig{{Encrypt: true}, {TLS: new(tls.Config)}} {
		_, err := r.tryOpen(func(s *settings) {
			r.datagrams(s)
			s.domain.Encrypt, s.domain.TLS = demand.Encrypt, demand.TLS
		})
		require.Error(r, err)
		if demand.Encrypt {
			require.ErrorIs(r, err, fabric.ErrNotSupported)
		}
	}
}

func datagramEnds(r *rank) {
	r.join(r.datagrams)
	other := r.open(func(s *settings) {
		r.datagrams(s)
		s.cq.ManualProgress, s.domain.UnexpectedBytes = false, 0
	})
	to := r.insert(other.ep.Name())
	post := func(tag uint64) {
		require.NoError(r, r.ep.Send(pattern(tag, 8), fabric.SendOp{To: to, Tag: tag, Context: tag, Flags: fabric.More}))
	}
	post(1)
	post(2)
	require.NoError(r, r.ep.Cancel(1))
	require.NoError(r, r.ep.Flush(r.ctx, to))
	r.fails(fabric.OpSend, 1, fabric.ErrCanceled)
	r.ok(fabric.OpSend, 2)

	post(3)
	r.recv(nil, fabric.RecvOp{From: to, Context: 3})
	require.NoError(r, r.av.Remove(to))
	r.fails(fabric.OpSend, 3, fabric.ErrBadPeer)
	r.fails(fabric.OpRecv, 3, fabric.ErrBadPeer)

	to = r.insert(other.ep.Name())
	post(4)
	r.recv(nil, fabric.RecvOp{Context: 4})
	require.NoError(r, r.ep.Close())
	r.ok(fabric.OpSend, 4)
	r.fails(fabric.OpRecv, 4, fabric.ErrClosed)
	other.expect(fabric.AnyPeer, 2, 8)
	other.expect(fabric.AnyPeer, 4, 8)
	other.collect(r.within(r.moment() + time.Millisecond))
	require.Zero(r, other.ep.Stats().QueuedBytes, "a send that failed has arrived")
}

func datagramsAllocateNothing(r *rank) {
	out, in := pattern(1, 64), make([]byte, 64)
	await := func(n int) {
		for n > 0 {
			k, err := r.cq.Wait(r.ctx, r.batch[:n])
			if n -= k; err != nil {
				require.NoError(r, err)
			}
		}
	}
	r.allocatesNothing("a datagram", func() {
		r.accepted(r.ep.Recv(in, fabric.RecvOp{From: r.other}))
		r.accepted(r.ep.Send(out, fabric.SendOp{To: r.other, Tag: 1, Flags: fabric.Inject}))
		r.accepted(r.ep.Send(out, fabric.SendOp{To: r.other}))
		await(2)
		r.accepted(r.ep.Recv(in, fabric.RecvOp{Tag: 1}))
		await(1)
	})
}
