package engine

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

// These tests show that cost grows no faster than the job. They count the steps of
// searches, and the bytes that are allocated.

// A job prepares n of something, and returns the work to be measured and the
// endpoints whose steps count.
type job func(t *testing.T, n int) (work func(), rigs []*rig)

func searchSteps(rigs []*rig) (n int) {
	for _, r := range rigs {
		n += r.ep.searchSteps
		for _, s := range r.ep.spaces {
			n += s.tagged.Receives.Steps() + s.tagged.Messages.Steps() + s.untagged.Receives.Steps() + s.untagged.Messages.Steps()
		}
	}
	return n
}

func allocatedBytes() int {
	var s runtime.MemStats
	runtime.ReadMemStats(&s)
	return int(s.TotalAlloc)
}

// checkLinear runs a job at n and at ten times n.
func checkLinear(t *testing.T, name string, n, stepsEach int, prepare job) {
	t.Run(name, func(t *testing.T) {
		var bytes [2]int
		for i, n := range []int{n, 10 * n} {
			work, rigs := prepare(t, n)
			steps, before := searchSteps(rigs), allocatedBytes()
			work()
			bytes[i] = allocatedBytes() - before
			require.LessOrEqual(t, searchSteps(rigs)-steps, n*stepsEach, "steps for %d", n)
		}
		// A slice that doubles may have just done so, and pools may serve all of the small job.
		require.LessOrEqual(t, bytes[1], 30*max(bytes[0], 64*n), "bytes allocated, against %d for a tenth", bytes[0])
	})
}

// An order lists the numbers below n.
type order func(n int) []int

func inOrder(n int) []int {
	s := make([]int, n)
	for i := range s {
		s[i] = i
	}
	return s
}

func reversed(n int) []int {
	s := inOrder(n)
	slices.Reverse(s)
	return s
}

func shuffled(n int) []int { return rand.New(rand.NewPCG(1, 1)).Perm(n) }

var orders = map[string]order{"in order": inOrder, "reversed": reversed, "shuffled": shuffled}

// costPair returns two endpoints with a link, and each one's handle for the other.
func costPair(t *testing.T) (a, b *rig, toB, toA fabric.Peer) {
	return costPairWith(t, fabric.EndpointConfig{EagerLimit: 1})
}

func costPairWith(t *testing.T, cfg fabric.EndpointConfig) (a, b *rig, toB, toA fabric.Peer) {
	net := newSimNet(1)
	a, b = newRig(t, net, fabric.DomainConfig{}, cfg), newRig(t, net, fabric.DomainConfig{}, cfg)
	toB, toA = a.insert(b.ep.Name()), b.insert(a.ep.Name())
	check(a.ep.Send(nil, fabric.SendOp{To: toB}))
	check(b.ep.Recv(nil, fabric.RecvOp{}))
	runAll(a, b)
	require.NoError(t, a.one().Err)
	require.NoError(t, b.one().Err)
	return a, b, toB, toA
}

// announcedPayload is above the eager limit of a costPair.
var announcedPayload = []byte{1, 2}

func costTag(i int) uint64 { return uint64(i) << 8 }

func sendTags(from, to *rig, peer fabric.Peer, payload []byte, numbers []int) {
	for _, i := range numbers {
		check(from.ep.Send(payload, fabric.SendOp{To: peer, Tag: costTag(i), Context: costTag(i)}))
	}
	runAll(from, to)
}

// requireEnded checks that n operations have ended with that error, or with none.
func requireEnded(t *testing.T, r *rig, n int, want error) {
	done := r.take()
	require.Len(t, done, n)
	for _, c := range done {
		require.ErrorIs(t, c.Err, want)
		require.True(t, want != nil || c.Tag == c.Context, "a receive has another's message")
	}
}

func TestCostOfMatching(t *testing.T) {
	for name, c := range map[string]struct {
		masks    []uint64
		directed bool
	}{
		"exact":            {[]uint64{0}, false},
		"masked":           {[]uint64{0xff}, false},
		"masked, directed": {[]uint64{0xff}, true},
		"masks in turn":    {[]uint64{0x0f, 0xf0, 0xff << 56, 1}, true},
	} {
		receive := func(r *rig, from fabric.Peer, numbers []int) {
			if !c.directed {
				from = fabric.AnyPeer
			}
			for _, i := range numbers {
				check(r.ep.Recv(nil, fabric.RecvOp{From: from, Tag: costTag(i), Ignore: c.masks[i%len(c.masks)], Context: costTag(i)}))
			}
		}
		for orderName, order := range orders {
			steps := 5 * len(c.masks)
			if orderName == "in order" {
				steps = 0
			}
			checkLinear(t, name+", "+orderName+", messages first", 200, steps, func(t *testing.T, n int) (func(), []*rig) {
				a, b, toB, toA := costPair(t)
				sendTags(a, b, toB, nil, inOrder(n))
				return func() {
					receive(b, toA, order(n))
					requireEnded(t, b, n, nil)
				}, []*rig{b}
			})
			checkLinear(t, name+", "+orderName+", receives first", 200, steps, func(t *testing.T, n int) (func(), []*rig) {
				a, b, toB, toA := costPair(t)
				return func() {
					receive(b, toA, inOrder(n))
					sendTags(a, b, toB, nil, order(n))
					requireEnded(t, b, n, nil)
				}, []*rig{b}
			})
		}
	}
}

func TestCostOfCancels(t *testing.T) {
	for name, order := range orders {
		// One step on the side that cancels, and one on the side that withdraws.
		checkLinear(t, "announced sends, "+name, 200, 2, func(t *testing.T, n int) (func(), []*rig) {
			a, b, toB, _ := costPair(t)
			sendTags(a, b, toB, announcedPayload, inOrder(n))
			require.Equal(t, n, b.ep.Stats().Announcements)
			return func() {
				for _, i := range order(n) {
					check(a.ep.Cancel(costTag(i)))
				}
				runAll(a, b)
				requireEnded(t, a, n, fabric.ErrCanceled)
				require.Zero(t, b.ep.Stats().Announcements)
			}, []*rig{a, b}
		})
		checkLinear(t, "receives, "+name, 200, 3, func(t *testing.T, n int) (func(), []*rig) {
			a, b, toB, toA := costPair(t)
			for i := range n {
				check(b.ep.Recv(nil, fabric.RecvOp{From: toA, Tag: costTag(i), Context: costTag(i)}))
			}
			sendTags(a, b, toB, nil, []int{n}) // it matches none, so all are hashed, and leave gaps
			return func() {
				for _, i := range order(n) {
					check(b.ep.Cancel(costTag(i)))
				}
				requireEnded(t, b, n, fabric.ErrCanceled)
			}, []*rig{b}
		})
	}
}

// pendingForEachPeer is the number of operations that busyHub posts for one peer.
const pendingForEachPeer = 3

// busyHub returns an endpoint with n peers. Each has stored messages, credit that is
// withheld, receives that name it, and a send that it has not matched.
func busyHub(t *testing.T, n int) (hub *rig, peers []*rawPeer, handles []fabric.Peer) {
	hub = newRig(t, newSimNet(1), fabric.DomainConfig{UnexpectedBytes: 1}, fabric.EndpointConfig{EagerLimit: 1})
	for i := range n {
		secret := [16]byte{1, byte(i), byte(i >> 8)}
		h, p := hub.insert(rawName(secret)), hub.dialIn()
		require.Zero(t, p.prove(hub.ep.identity.Secret, persona{secret: secret, claim: nameClaim(secret)}))
		check(hub.ep.Recv(nil, fabric.RecvOp{From: h, Tag: 1}))
		check(hub.ep.Recv(nil, fabric.RecvOp{From: h, Flags: fabric.Untagged}))
		check(hub.ep.Send(announcedPayload, fabric.SendOp{To: h}))
		p.write(rawFrame(wire.KindEager, 0, 0, 2, 0, 0), rawFrame(wire.KindAnnounce, 0, 0, 2, 0, 1, words(100)))
		require.NotZero(t, hub.ep.linkOf(h).flow(0).account.Withheld())
		peers, handles = append(peers, p), append(handles, h)
	}
	require.Empty(t, hub.take())
	return hub, peers, handles
}

func TestCostOfLosingPeers(t *testing.T) {
	const steps = 2 * pendingForEachPeer
	checkLinear(t, "lost at once", 40, steps, func(t *testing.T, n int) (func(), []*rig) {
		hub, peers, _ := busyHub(t, n)
		return func() {
			for _, p := range peers {
				p.w.cut()
			}
			runAll(hub)
			requireEnded(t, hub, n*pendingForEachPeer, fabric.ErrPeerLost)
			require.Zero(t, hub.ep.Stats().Announcements)
		}, []*rig{hub}
	})
	for name, order := range orders {
		checkLinear(t, "removed, "+name, 40, steps, func(t *testing.T, n int) (func(), []*rig) {
			hub, _, handles := busyHub(t, n)
			return func() {
				for _, i := range order(n) {
					check(hub.av.Remove(handles[i]))
				}
				requireEnded(t, hub, n*pendingForEachPeer, fabric.ErrBadPeer)
				require.Zero(t, hub.ep.budget.Stored())
			}, []*rig{hub}
		})
	}
	checkLinear(t, "beside as many channels", 40, steps, func(t *testing.T, n int) (func(), []*rig) {
		hub, _, handles := busyHub(t, n)
		for i := range n {
			idleChannel(hub, 1+i)
		}
		return func() {
			for _, h := range handles {
				check(hub.ep.Disconnect(h))
			}
			requireEnded(t, hub, n*pendingForEachPeer, fabric.ErrPeerLost)
		}, []*rig{hub}
	})
}

func idleChannel(r *rig, number int) fabric.Channel {
	ch, err := r.ep.OpenChannel(fabric.ChannelConfig{Number: number, Handler: func(fabric.Completion) {}})
	check(err)
	return ch
}

func TestCostOfClosing(t *testing.T) {
	checkLinear(t, "an endpoint", 40, 2*pendingForEachPeer, func(t *testing.T, n int) (func(), []*rig) {
		hub, _, _ := busyHub(t, n)
		return func() {
			hub.close()
			requireEnded(t, hub, n*pendingForEachPeer, fabric.ErrClosed)
		}, []*rig{hub}
	})
	checkLinear(t, "channels, beside as many claimed messages", 100, 2, func(t *testing.T, n int) (func(), []*rig) {
		a, b, toB, _ := costPair(t)
		sendTags(a, b, toB, nil, inOrder(n))
		var channels []fabric.Channel
		for i := range n {
			ch := idleChannel(b, 1+i)
			check(idleChannel(a, 1+i).Send(nil, fabric.SendOp{To: toB}))
			check(ch.Recv(nil, fabric.RecvOp{Tag: 1}))
			channels = append(channels, ch)
		}
		runAll(a, b)
		for i, ch := range channels {
			_, own, _ := ch.Peek(fabric.RecvOp{Flags: fabric.Claim})
			_, other, _ := b.ep.Peek(fabric.RecvOp{Tag: costTag(i), Flags: fabric.Claim})
			require.True(t, own && other)
		}
		return func() {
			for _, ch := range channels {
				check(ch.Close())
			}
			require.Len(t, b.ep.claimed, n, "those of the endpoint itself stay")
		}, []*rig{b}
	})
}

// pausedPair is a costPair with credit for n of anything. A rig that is not run is paused.
func pausedPair(t *testing.T, n, eagerLimit int) (a, b *rig, toB, toA fabric.Peer) {
	return costPairWith(t, fabric.EndpointConfig{EagerLimit: eagerLimit, Depth: n, Window: 8 * n * max(eagerLimit, 64)})
}

// giveUpInTurn cancels each operation when the one before has ended.
func giveUpInTurn(t *testing.T, r *rig, numbers []int, want error) {
	for _, i := range numbers {
		r.giveUp(costTag(i))
		require.ErrorIs(t, r.one().Err, want)
	}
}

func TestCostOfCancelsAgainstAPausedPeer(t *testing.T) {
	receive := func(r *rig, from fabric.Peer, n int) {
		for i := range n {
			check(r.ep.Recv(make([]byte, len(announcedPayload)), fabric.RecvOp{From: from, Tag: costTag(i), Context: costTag(i)}))
		}
	}
	send := func(r *rig, to fabric.Peer, payload []byte, n int) {
		for i := range n {
			check(r.ep.Send(payload, fabric.SendOp{To: to, Tag: costTag(i), Context: costTag(i)}))
		}
	}
	for name, order := range orders {
		checkLinear(t, "sends that are awaited, "+name, 100, 4, func(t *testing.T, n int) (func(), []*rig) {
			a, b, toB, toA := pausedPair(t, n, 1)
			receive(b, toA, n)
			send(a, toB, announcedPayload, n)
			return func() {
				for _, i := range order(n) {
					check(a.ep.Cancel(costTag(i)))
				}
				a.pass(grace)
				requireEnded(t, a, n, fabric.ErrCanceled)
				runAll(a, b)
				require.EqualValues(t, n, b.ep.Stats().Unmatched)
				require.True(t, a.ep.standIns.Empty())
			}, []*rig{a, b}
		})
		checkLinear(t, "receives that are matched, "+name, 100, 4, func(t *testing.T, n int) (func(), []*rig) {
			a, b, toB, toA := pausedPair(t, n, 1)
			sendTags(a, b, toB, announcedPayload, inOrder(n))
			receive(b, toA, n)
			return func() {
				giveUpInTurn(t, b, order(n), fabric.ErrCanceled)
				runAll(a, b)
				requireEnded(t, a, n, nil)
				receive(b, toA, n)
				requireEnded(t, b, n, nil)
			}, []*rig{a, b}
		})
		checkLinear(t, "sends that lend their bytes, "+name, 100, 2, func(t *testing.T, n int) (func(), []*rig) {
			a, _, toB, _ := pausedPair(t, n, 2*copyLimit)
			a.net.pipe = 1
			send(a, toB, noise[:2*copyLimit], n)
			return func() { giveUpInTurn(t, a, order(n), nil) }, []*rig{a}
		})
	}
}
