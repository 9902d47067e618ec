package fabtests

import (
	"bytes"
	"errors"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// The cases that count what a process holds do so in rank 1, where nothing else
// of the calling program runs.

func costCases() []*spec {
	quiet := []variant{procs, single}
	return []*spec{
		{name: "cost/messages", guarantee: bounded, variants: quiet, body: messagesAllocateNothing,
			checks: "a message allocates nothing: small or large, expected or not"},
		{name: "cost/remote-access", guarantee: bounded, variants: quiet, needs: fabric.RMA | fabric.Atomics, body: accessesAllocateNothing,
			checks: "a read, write or atomic allocates nothing, at its origin or its target"},
		{name: "cost/requests", guarantee: bounded, variants: quiet, needs: fabric.Requests, body: requestsAllocateNothing,
			tune:   func(s *settings) { s.endpoint.EagerLimit = kib },
			checks: "a round of a request allocates nothing, nor does a detached post"},
		{name: "cost/cancel", guarantee: bounded, variants: quiet, needs: fabric.Requests, body: cancelsCostNothing,
			checks: "a receive that its request's Cancel stops allocates nothing, and is not counted"},
		{name: "cost/reinsert", guarantee: bounded, variants: onlyProcs, body: alone(reinsertsKeepNothing),
			checks: "memory does not grow as names are removed and inserted"},
	}
}

func heapInUse() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc)
}

func allocations() int {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.Mallocs)
}

// recordAllocations starts to count the allocation that crypto/tls makes for each record
// that it reads, and returns what ends that.
func recordAllocations() (stop func() int) {
	total := func() (n int) {
		runtime.GC() // which brings the profile up to date
		size, _ := runtime.MemProfile(nil, true)
		sites := make([]runtime.MemProfileRecord, 2*size+1024)
		size, _ = runtime.MemProfile(sites, true)
		for _, site := range sites[:min(size, len(sites))] {
			frames := runtime.CallersFrames(site.Stack())
			at, more := frames.Next()
			for more && strings.HasPrefix(at.Function, "runtime.") {
				at, more = frames.Next()
			}
			if at.Function == "crypto/tls.(*Conn).readFromUntil" {
				n += int(site.AllocObjects)
			}
		}
		return n
	}
	rate, before := runtime.MemProfileRate, total()
	runtime.MemProfileRate = 1
	return func() int {
		runtime.MemProfileRate = rate
		return total() - before
	}
}

// numbered lists the entries of a directory in /proc.
func numbered(dir string) (numbers []int) {
	entries, _ := os.ReadDir(dir) // callers notice an empty list
	for _, e := range entries {
		if n, err := strconv.Atoi(e.Name()); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// holdings are the resources of this process that Close must give back.
type holdings struct{ Goroutines, Descriptors, SharedMappings int }

func (r *rank) holdings() holdings {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(r, err)
	h := holdings{runtime.NumGoroutine(), len(numbered("/proc/self/fd")), bytes.Count(maps, []byte(" rw-s "))}
	require.NotZero(r, h.Descriptors)
	return h
}

func (r *rank) holdsNoMoreThan(before holdings) {
	var now holdings
	settled := r.soon(func() bool {
		now = r.holdings()
		return now.Goroutines <= before.Goroutines && now.Descriptors <= before.Descriptors && now.SharedMappings <= before.SharedMappings
	})
	require.True(r, settled, "the process had %+v, and now has %+v", before, now)
}

// soon allows a goroutine that has finished its work the time to exit.
func (r *rank) soon(done func() bool) bool {
	for ctx := r.within(r.limit(5 * time.Second)); !done(); time.Sleep(time.Millisecond) {
		if ctx.Err() != nil {
			return false
		}
	}
	return true
}

// allocatesNothing runs rounds on both ranks, and counts allocations in rank 1.
// Pools and the runtime allocate now and then, but not in every other round. Some
// pools fill all at once, as at the first unexpected message, which timing may put in
// any round. That spoils one of two counts.
func (r *rank) allocatesNothing(what string, round func()) {
	rounds := max(r.count(40, 10000), 40)
	for range rounds / 2 {
		round()
	}
	if made := min(r.allocationsIn(rounds, round), r.allocationsIn(rounds, round)); r.id == 1 {
		require.Less(r, made, rounds/2, "allocations in %d rounds of %s", rounds, what)
	}
}

func (r *rank) allocationsIn(rounds int, round func()) int {
	excused := func() int { return 0 }
	if link, _ := r.ep.PeerInfo(r.other); r.id == 1 && link.TLS != nil {
		excused = recordAllocations()
	}
	before := allocations()
	for range rounds {
		round()
	}
	made := allocations() - before
	return made - excused()
}

// frugally posts, and waits for one success. It allocates nothing itself, and
// polls, because a sleep may.
func (r *rank) frugally(posted error) {
	require.NoError(r, posted)
	for tries := 1; ; tries++ {
		k, err := r.cq.Read(r.batch[:1])
		require.NoError(r, err)
		if k == 1 {
			require.NoError(r, r.batch[0].Err)
			return
		}
		if tries%64 == 0 {
			require.NoError(r, r.ctx.Err())
			yield()
		}
	}
}

func messagesAllocateNothing(r *rank) {
	for _, size := range []int{8, 4 * kib, 64 * kib} {
		buf := make([]byte, size)
		r.allocatesNothing(strconv.Itoa(size)+" bytes", func() {
			for turn := range 2 {
				if turn == r.id {
					r.frugally(r.ep.Send(buf, fabric.SendOp{To: r.other, Tag: 1}))
					r.frugally(r.ep.Send(buf[:8], fabric.SendOp{To: r.other, Tag: 2}))
					r.frugally(r.ep.Send(buf[:8], fabric.SendOp{To: r.other, Tag: 3}))
				} else { // the second message is unexpected when the third is received
					r.frugally(r.ep.Recv(buf, fabric.RecvOp{Tag: 1}))
					r.frugally(r.ep.Recv(buf, fabric.RecvOp{Tag: 3}))
					r.frugally(r.ep.Recv(buf, fabric.RecvOp{Tag: 2}))
				}
			}
		})
	}
}

func accessesAllocateNothing(r *rank) {
	buf := make([]byte, 64*kib)
	region, err := r.ep.Register(r.mapped(len(buf)), fabric.RegionConfig{Access: readWrite | fabric.RemoteAtomic})
	require.NoError(r, err)
	tell(r, 1-r.id, region.Handle())
	t := target{peer: r.other, handle: hear[fabric.Handle](r, 1-r.id)}
	add := t.atomic(fabric.AtomicAdd, fabric.Uint64)
	add.Result = buf[8:16]
	r.allocatesNothing("remote accesses", func() {
		r.frugally(r.ep.Write(buf, t.at(0)))
		r.frugally(r.ep.Read(buf, t.at(0)))
		r.frugally(r.ep.Atomic(buf[:8], add))
	})
}

func requestsAllocateNothing(r *rank) {
	ch, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: 1, Handler: ignore})
	require.NoError(r, err)
	req, in, out := r.request(ch), make([]byte, 2*kib), make([]byte, 2*kib)
	exchange := func(peer fabric.Peer, size int, flags fabric.Flags) {
		require.NoError(r, ch.Recv(in[:size], fabric.RecvOp{From: peer, Request: req}))
		require.NoError(r, ch.Send(out[:size], fabric.SendOp{To: peer, Flags: flags, Request: req}))
	}
	wait := func() {
		_, err := req.Wait(r.ctx)
		require.NoError(r, err)
	}
	r.allocatesNothing("a request", func() {
		exchange(r.peers[r.id], 8, 0)
		wait()
		exchange(r.other, 8, fabric.Detach)
		exchange(r.other, len(out), 0)         // which is announced
		for tries := 1; !req.Done(); tries++ { // as in frugally
			require.NoError(r, r.ep.Progress())
			if tries%64 == 0 {
				require.NoError(r, r.ctx.Err())
				yield()
			}
		}
		wait()
	})
}

func cancelsCostNothing(r *rank) {
	r.greet()
	req, buf, before := r.request(r.ep), make([]byte, 8), r.ep.Stats()
	r.allocatesNothing("cancelled receives", func() {
		for _, from := range [...]fabric.Peer{r.other, fabric.AnyPeer} {
			require.NoError(r, r.ep.Recv(buf, fabric.RecvOp{From: from, Request: req}))
		}
		req.Cancel()
		if done, err := req.Wait(r.ctx); len(done) != 2 || !errors.Is(err, fabric.ErrCanceled) {
			require.Fail(r, "two receives were not cancelled", "%+v, %v", done, err)
		}
	})
	after := r.ep.Stats()
	require.Equal(r, before.Errors, after.Errors, "Stats.Errors")
	require.Equal(r, before.Recvs, after.Recvs, "Stats.Recvs")
}

func reinsertsKeepNothing(r *rank) {
	name := r.deadName()
	before := heapInUse()
	for range r.count(20000, 1000000) {
		require.NoError(r, r.av.Remove(r.insert(name)))
	}
	require.Less(r, heapInUse()-before, 64*kib)
}
