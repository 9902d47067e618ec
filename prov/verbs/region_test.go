//go:build verbs && cgo

package verbs

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
)

// unwatchable returns memory that the cache does not keep.
func unwatchable(t *testing.T, size int) []byte {
	buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(buf)) })
	return buf
}

func TestRegionIsNotRegisteredAgain(t *testing.T) {
	for name, c := range map[string]struct {
		fabric.DomainConfig
		access   fabric.Access
		ofDomain bool
	}{
		"local": {}, "of the domain": {ofDomain: true}, "remote": {access: fabric.RemoteRead},
		"no cache": {DomainConfig: fabric.DomainConfig{CacheEntries: -1}}, "small cache": {DomainConfig: fabric.DomainConfig{CacheBytes: 100}},
	} {
		t.Run(name, func(t *testing.T) {
			all := unwatchable(t, 4*large)
			a, b := setup{domain: c.DomainConfig}.pair(t)
			register := a.Register
			if c.ofDomain {
				register = a.domain.Register
			}
			_, err := register(all, fabric.RegionConfig{Access: c.access})
			require.NoError(t, err)
			theirs := make([]byte, large)
			op := fabric.RMAOp{Peer: a.peer, Region: b.region(theirs, fabric.RemoteRead|fabric.RemoteWrite).Handle()}
			var before int
			for i := range 4 {
				part := fill(all[i*large:][:large], i)
				carry(a, b, part, theirs)
				carry(b, a, fill(theirs, i+10), part)
				a.must(a.Write(part, op))
				a.must(a.Read(part, op))
				if i == 0 {
					before = a.stat("cache.registrations")
				}
			}
			require.Equal(t, before, a.stat("cache.registrations"))
			require.Equal(t, []int{4, 4, 0}, []int{a.stat("pulls"), b.stat("pulls"), a.stat("copies")})
		})
	}
}

func TestEndpointsOfADomainShareMemory(t *testing.T) {
	leaksNothing(t)
	first, peer := setup{}.node(t), setup{}.node(t)
	second := setup{}.sibling(first)
	out, shared, own := pattern(large, 1), pattern(large, 2), pattern(large, 3)
	ofDomain, err := first.domain.Register(shared, fabric.RegionConfig{Access: fabric.RemoteRead})
	require.NoError(t, err)
	ofFirst := first.region(own, fabric.RemoteRead)
	in := make([]byte, large)
	for _, n := range []*node{first, second} {
		introduce(n, peer)
		carry(n, peer, out, in)
		peer.must(peer.Read(in, fabric.RMAOp{Peer: peer.peer, Region: ofDomain.Handle()}))
		require.True(t, bytes.Equal(shared, in))
	}
	require.Equal(t, []int{1, 2}, []int{second.stat("cache.entries"), peer.stat("reads")})
	require.ErrorIs(t, peer.result(peer.Read(in, fabric.RMAOp{Peer: peer.peer, Region: ofFirst.Handle()})), fabric.ErrBadKey)
	require.NoError(t, ofDomain.Close())
	require.ErrorIs(t, peer.result(peer.Read(in, fabric.RMAOp{Peer: peer.peer, Region: ofDomain.Handle()})), fabric.ErrBadKey)
	_, err = first.domain.Register(shared, fabric.RegionConfig{Access: fabric.RemoteRead}) // for the domain's Close to end
	require.NoError(t, err)
}

func TestOfferEndsWithItsSend(t *testing.T) { offerEndsWithItsSend(t) }

func offerEndsWithItsSend(t *testing.T) {
	r := newRally(t, large)
	sender, receiver := r.a.onlyLink(), r.b.onlyLink()
	for start := time.Now(); sender.target.ring.Len() > 0; {
		require.NoError(t, r.a.Progress())
		require.Less(t, time.Since(start), hangLimit)
	}
	// readWith reads a byte over the receiver's lane, and waits for the device's answer.
	readWith := func(key wire.Span) ibv.Status {
		sink, done := &r.b.port.memory.sink, make([]ibv.Completion, 1)
		require.NoError(t, receiver.lane.qp.Post([]ibv.Request{{
			Op: ibv.Read, Flags: ibv.Signaled, Local: sink.Addr, LKey: uint32(sink.Key), Len: 1, Remote: key.Addr, RKey: key.RKey,
		}}))
		for start := time.Now(); ; {
			n, err := receiver.laneLease.CQ().cq.Poll(done)
			require.NoError(t, err)
			if n > 0 && done[0].QP() == receiver.lane.qp.Number {
				return done[0].Status()
			}
			require.Less(t, time.Since(start), hangLimit)
		}
	}
	require.Equal(t, 1, r.b.stat("pulls"))
	require.Equal(t, ibv.Success, readWith(receiver.lane.board))
	require.True(t, readWith(sender.offers.all[0].spans[0]).Refused())
}

func TestLanesAreMadeAtFirstUse(t *testing.T) {
	a, b := shipped.pair(t)
	pairs := func() []int { return []int{a.stat("queue_pairs"), b.stat("queue_pairs")} }
	carry(a, b, pattern(20_000, 1), make([]byte, 20_000))
	require.Equal(t, []int{1, 1}, pairs())
	a.must(a.Write([]byte{1}, fabric.RMAOp{Peer: a.peer, Region: b.region(make([]byte, 1), fabric.RemoteWrite).Handle()}))
	require.Equal(t, []int{2, 2, 1}, append(pairs(), a.stat("writes")))
	for i := range 2 {
		carry(a, b, pattern(1<<20, i), make([]byte, 1<<20))
		require.Equal(t, i, b.stat("pulls"))
	}
	require.Equal(t, []int{3, 3}, pairs())
}

func TestMiddleSizesAreCopiedUntilTheyComeBack(t *testing.T) {
	const size, count = 17 << 10, 20
	a, b := setup{asShipped: true, Config: Config{Preconnect: true, CopyLimit: 4 * size}}.pair(t)
	out, in, far := pattern(count*size, 1), make([]byte, count*size), make([]byte, size)
	op := fabric.RMAOp{Peer: a.peer, Region: b.region(far, fabric.RemoteRead|fabric.RemoteWrite).Handle()}
	for i := range count {
		part, back := out[i*size:][:size], make([]byte, size)
		carry(a, b, part, in[i*size:][:size])
		a.must(a.Write(part, op))
		a.must(a.Read(back, op))
		require.True(t, bytes.Equal(part, back))
	}
	require.Equal(t, []int{0, count}, []int{a.stat("cache.entries") + b.stat("cache.entries"), a.stat("reads")})
	for i := range count {
		carry(a, b, fill(out[:size], i), in[:size])
	}
	require.Equal(t, []int{1, 1}, []int{a.stat("cache.entries"), b.stat("cache.entries")})
	require.Greater(t, b.stat("pulls"), count/2)
}

func TestCopyLimitFollowsTheCostOfRegistering(t *testing.T) {
	for registering, want := range map[time.Duration]int{1: minCopyLimit, 32: 128 << 10, 1000: maxCopyLimit} {
		require.Equal(t, want, copyLimitFor(64<<10, 4*time.Microsecond, registering*time.Microsecond))
	}
}

func TestWriteWithDataIsOneRequest(t *testing.T) {
	a, b := setup{}.pair(t)
	buf, out := make([]byte, 512), pattern(512, 1)
	op := fabric.RMAOp{Peer: a.peer, Region: b.region(buf, fabric.RemoteWrite).Handle(), Flags: fabric.WithData, Data: 7}
	a.must(a.Write(out, op))
	require.EqualValues(t, 7, b.next().Data)
	before := a.stat("sends")
	a.must(a.Write(fill(out, 2), op))
	b.next()
	require.Equal(t, out, buf)
	require.Equal(t, []int{1, 0}, []int{a.stat("sends") - before, a.stat("rdma_requests")})
}

func TestAtomicWaitsForEarlierRead(t *testing.T) {
	r := newRally(t, 8)
	region := r.b.region(fabric.Bytes(make([]uint64, 1)), fabric.RemoteRead|fabric.RemoteDeviceAtomic)
	require.NoError(t, r.a.add(region, 0, 1, nil))
	require.NoError(t, r.a.Read(r.in, fabric.RMAOp{Peer: r.a.peer, Region: region.Handle()}))
	require.NoError(t, r.a.add(region, 0, 1, nil))
	require.NoError(t, r.a.add(region, 0, 1, nil))
	r.await(4)
	require.Equal(t, 1, r.a.stat("fenced_requests"))
}

func TestTrafficClassAndServiceLevel(t *testing.T) {
	t.Setenv("WEFT_VERBS_TRAFFIC_CLASS", "0x6A")
	a, b := setup{Config: Config{ServiceLevel: 3}}.pair(t)
	carry(a, b, pattern(large, 1), make([]byte, large))
	for _, n := range []*node{a, b} {
		info, err := n.PeerInfo(n.peer)
		require.NoError(t, err)
		require.Contains(t, info.Detail, "traffic class 106, service level 3")
	}
}
