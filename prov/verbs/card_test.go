//go:build verbs && cgo

package verbs

import (
	"fmt"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/prov/verbs/internal/ibv"
	"github.com/weft-fabric/weft/prov/verbs/internal/wire"
	"github.com/weft-fabric/weft/util/engine"
)

// These tests make the device act like a card, through ibv.Mimic.

var shipped = setup{asShipped: true}

func greet(a, b *node) {
	introduce(a, b)
	carry(a, b, pattern(8, 1), make([]byte, 8))
}

func pinnedBytes(t *testing.T) (kib int) {
	_, err := fmt.Sscanf(status(t, "VmPin"), "VmPin: %d", &kib)
	require.NoError(t, err)
	return kib << 10
}

// This is the calculation in docs/verbs.md, and a check of its first line on the device.
func TestLockedMemoryForManyPeers(t *testing.T) {
	const peers = 1000
	s := sizesFor(&ibv.Device{MaxRequests: 32768, MaxCQ: 1<<22 - 1}, fabric.EndpointConfig{Depth: 256, Window: 256 << 10}, Config{}, 1<<40)
	each := ibv.CardQPBytes(s.messageQP()) + wire.FirstCredits*smallChunk
	require.Equal(t, 20<<10, each)
	total := peers*(each+smallChunk) + smallSends*smallChunk + card.SlabBytes + (s.receiveBuffers+s.sendBuffers)*s.chunk
	for room, size := 0, firstCQ; room < peers; size *= cqGrowth {
		room += size / s.messageEntries()
		total += ibv.CardCQBytes(size)
	}
	t.Logf("%.2f MiB", float64(total)/(1<<20))
	require.LessOrEqual(t, total, 32<<20)

	needDevice(t)
	isolate(t, func() {
		ibv.Mimic.ChargeQueues = true
		lean := setup{asShipped: true, Config: Config{ReceiveBuffers: 1}}
		var sides [2][]*node
		for i := range 8 {
			sides[i%2] = append(sides[i%2], lean.node(t))
		}
		greet(sides[0][0], sides[1][0])
		before := pinnedBytes(t)
		for _, a := range sides[0] {
			for _, b := range sides[1] {
				greet(a, b)
			}
		}
		// The small buffers come from each endpoint's first slab, and six more have a large one.
		require.Equal(t, 15*2*ibv.CardQPBytes(s.messageQP())+6*(20<<10), pinnedBytes(t)-before)
	})
}

func TestIdleEntriesGiveWay(t *testing.T) {
	needDevice(t)
	unprivileged(t, func() {
		ibv.Mimic.ChargeQueues = true
		limitLockedMemory(t, 8<<20)
		hoarder := setup{domain: fabric.DomainConfig{CacheBytes: 1 << 30}}.node(t)
		var buffers [][]byte
		hoard := func() {
			for before := hoarder.stat("cache.evictions"); hoarder.stat("cache.evictions") == before; {
				buffers = append(buffers, make([]byte, 32<<10))
				require.NoError(t, hoarder.region(buffers[len(buffers)-1], 0).Close())
			}
		}
		hoard()
		a := shipped.sibling(hoarder)
		hoard()
		b := setup{}.node(t) // of another domain
		hoard()
		greet(hoarder, b)
		hoard()
		carry(hoarder, b, pattern(large, 1), make([]byte, large))
		require.Equal(t, 1, b.stat("pulls"))
		hoard()
		greet(a, b)
		runtime.KeepAlive(buffers)
	})
}

func TestCacheIsSizedFromTheLimit(t *testing.T) {
	needDevice(t)
	unprivileged(t, func() {
		limitLockedMemory(t, 8<<20)
		a, all := shipped.node(t), make([]byte, 6<<20)
		for i := range 6 {
			require.NoError(t, a.region(all[i<<20:][:1<<20], 0).Close())
		}
		require.Equal(t, 4<<20, a.stat("cache.bytes"))
		runtime.KeepAlive(all)
	})
}

func TestQueuePairsRunOut(t *testing.T) {
	needDevice(t)
	isolate(t, func() {
		ibv.Mimic.Edit = func(d *ibv.Device) { d.MaxQPs = 3 }
		a, b := shipped.pair(t)
		// There is room for a's lane, and not for its target at b. Frames do the work.
		buf, out := make([]byte, large), pattern(large, 1)
		r := b.region(buf, fabric.RemoteWrite|fabric.RemoteDeviceAtomic)
		a.must(a.Write(out, fabric.RMAOp{Peer: a.peer, Region: r.Handle()}))
		require.Equal(t, out, buf)
		require.ErrorContains(t, a.result(a.add(r, 0, 1, nil)), "no room for another queue pair")
		carry(a, b, pattern(1<<20, 2), make([]byte, 1<<20))
		require.Zero(t, a.stat("writes")+b.stat("pulls"))

		spare, err := a.port.memory.ctx.CreateQP(ibv.QPConfig{CQ: a.port.lease.CQ().cq, Sends: 1})
		if err == nil {
			defer func() { require.NoError(t, spare.Destroy()) }()
		}
		err = a.result(a.Send(nil, fabric.SendOp{To: a.insert(shipped.node(t).Name())}))
		require.ErrorContains(t, err, "at most 3 queue pairs (max_qp)")
		carry(a, b, pattern(8, 3), make([]byte, 8))
	})
}

func TestLowLimits(t *testing.T) {
	needDevice(t)
	isolate(t, func() {
		ibv.Mimic.Edit = func(d *ibv.Device) {
			d.MaxRequests, d.MaxCQ, d.MaxReadsOut, d.Windows, d.Shifts = wire.FirstCredits+1, 32, 1, false, false
		}
		a, b := setup{}.pair(t)
		for _, size := range []int{8, 10_000, 1 << 20} {
			carry(a, b, pattern(size, size), make([]byte, size))
		}
		require.Equal(t, []int{1, 0}, []int{b.stat("pulls"), a.stat("windows")})
		offerEndsWithItsSend(t)

		out := pattern(large, 1)
		a.region(out, 0)
		before := a.stat("cache.registrations")
		carry(a, b, out, make([]byte, large))
		require.Equal(t, 1, b.stat("pulls"), "a region is copied, since its key could not be revoked")
		require.LessOrEqual(t, a.stat("cache.registrations"), before+1, "but for bounce buffers")
	})
}

func TestSlowPathQueryDoesNotFallBack(t *testing.T) {
	needDevice(t)
	isolate(t, func() {
		ibv.Mimic.RouteDelay = 2 * time.Second
		open := func() *node {
			n := &node{t: t}
			p := engine.NewProvider("both", 1, Transport(Config{}), sockets.Transport())
			info, err := fabric.Query(p, fabric.Hints{Config: fabric.DomainConfig{PeerTimeout: 2 * time.Second}})
			require.NoError(t, err)
			n.domain, err = info.Open()
			require.NoError(t, err)
			t.Cleanup(n.shut)
			require.NoError(t, shipped.open(n))
			return n
		}
		a := open()
		greet(a, open())
		require.Zero(t, a.Stats().Fallbacks)
		require.Equal(t, 1, a.stat("queue_pairs"))
	})
}

// A pipe with no reader stands in for the descriptor: both report EPOLLERR for ever.
func TestDriverGoesAway(t *testing.T) {
	leaksNothing(t)
	manual := setup{manual: true}
	a := manual.node(t)
	other, b := setup{}.sibling(a), setup{}.node(t)
	greet(other, b)
	require.NoError(t, other.Recv(nil, fabric.RecvOp{From: other.peer}))

	var pipe [2]int
	require.NoError(t, unix.Pipe(pipe[:]))
	defer func() { require.NoError(t, syscall.Close(pipe[1])) }()
	require.NoError(t, syscall.Close(pipe[0]))
	calls := 0
	require.NoError(t, a.port.watch(pipe[1], func() { calls++ }))
	a.silent(100 * time.Millisecond)
	require.Equal(t, 1, calls)
	require.ErrorContains(t, other.next().Err, "its driver has been unloaded")
	require.ErrorContains(t, manual.open(&node{t: t, domain: a.domain}), "open a new domain")
}
