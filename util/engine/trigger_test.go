package engine

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// A modelTrigger is a triggered send, whose context and tag are its index.
type modelTrigger struct {
	counter   int
	threshold uint64
	decided   bool
	want      error
}

// TestTriggersFollowTheirModel takes random steps on two counters, one of each kind. A plain
// list says how each trigger must end, and in what order the messages must arrive.
func TestTriggersFollowTheirModel(t *testing.T) {
	seen := map[error]int{}
	for seed := range uint64(100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { followTriggers(t, newSimNet(seed), seen) })
	}
	for _, end := range []error{nil, fabric.ErrCanceled, fabric.ErrNotStarted, fabric.ErrPeerLost, fabric.ErrClosed} {
		require.Positive(t, seen[end], "no trigger ended in %v", end)
	}
}

func followTriggers(t *testing.T, net *simNet, seen map[error]int) {
	net.pipe, net.jitter = pick(net, 100, 1<<16), net.oneIn(2)
	a := newRig(t, net, fabric.DomainConfig{}, fabric.EndpointConfig{SendQueue: 1, Window: pick(net, 1, 0)})
	b := plainRig(t, net)
	to := a.insert(b.ep.Name())
	var counters [2]fabric.Counter
	counters[0], _ = a.ep.OpenCounter()
	counters[1], _ = a.dom.OpenCounter()
	var good, bad [2]uint64
	var all []*modelTrigger
	var wantOrder []uint64

	end := func(m *modelTrigger, err error) { m.decided, m.want = true, err }
	endAll := func(err error) {
		for _, m := range all {
			if !m.decided {
				end(m, err)
			}
		}
	}
	decide := func(c int) {
		byThreshold := slices.Clone(all)
		slices.SortStableFunc(byThreshold, func(x, y *modelTrigger) int { return cmp.Compare(x.threshold, y.threshold) })
		for _, m := range byThreshold {
			switch {
			case m.decided || m.counter != c || good[c]+bad[c] < m.threshold:
			case good[c] >= m.threshold:
				end(m, nil)
				wantOrder = append(wantOrder, uint64(slices.Index(all, m)))
			default:
				end(m, fabric.ErrNotStarted)
			}
		}
	}

	drain := func() {
		for i := 0; a.ep.pending > 0; i++ {
			require.Less(t, i, 10000, "sends that have started do not end")
			settle(time.Millisecond, a, b)
		}
		settle(time.Second, a, b)
	}

	const steps, failing = 80, 1000
	for i := range uint64(steps) {
		check(b.ep.Recv(make([]byte, 2000), fabric.RecvOp{Ignore: ^uint64(0), Context: i}))
	}
	for range steps {
		c := net.rng.IntN(2)
		switch step := net.rng.IntN(20); {
		case step < 10:
			id, m := uint64(len(all)), &modelTrigger{counter: c, threshold: good[c] + uint64(net.rng.IntN(6))}
			all = append(all, m)
			check(a.ep.SendAfter(fabric.Trigger{Counter: counters[c], Threshold: m.threshold},
				make([]byte, pick(net, 0, 2000)), fabric.SendOp{To: to, Tag: id, Context: id}))
		case step < 14:
			n := uint64(net.rng.IntN(4))
			good[c] += n
			counters[c].Add(n)
		case step == 14:
			bad[c]++
			check(a.ep.Recv(nil, fabric.RecvOp{Counter: counters[c], Context: failing}))
			check(a.ep.Cancel(failing))
		case step == 15:
			bad[c] = 0
			_, _ = counters[c].TakeErrors()
		case step == 16:
			drain()
			check(a.ep.Disconnect(to))
			endAll(fabric.ErrPeerLost)
			drain()
		case len(all) > 0:
			if id := net.rng.IntN(len(all)); !all[id].decided {
				check(a.ep.Cancel(uint64(id)))
				end(all[id], fabric.ErrCanceled)
			}
		}
		decide(c)
		a.run()
		if net.oneIn(3) {
			runRound(a, b)
		}
	}
	drain()
	a.close()
	endAll(fabric.ErrClosed)

	done := slices.DeleteFunc(a.take(), func(c fabric.Completion) bool { return c.Context == failing })
	require.Len(t, done, len(all))
	slices.SortFunc(done, func(x, y fabric.Completion) int { return cmp.Compare(x.Context, y.Context) })
	for id, m := range all {
		require.EqualValues(t, id, done[id].Context)
		require.ErrorIs(t, done[id].Err, m.want, "trigger %d", id)
		seen[m.want]++
	}
	var order []uint64
	arrivals := b.take()
	slices.SortStableFunc(arrivals, func(x, y fabric.Completion) int { return cmp.Compare(x.Context, y.Context) })
	for _, c := range arrivals {
		order = append(order, c.Tag)
	}
	require.Equal(t, wantOrder, order)
	require.Zero(t, a.ep.triggered)
	require.Zero(t, a.ep.loop.Sources())
	require.Empty(t, a.ep.liveOperations())
}

func TestATriggerOutlastsAMerge(t *testing.T) {
	net := newSimNet(1)
	a := newRig(t, net, fabric.DomainConfig{}, fabric.EndpointConfig{Listen: "192.0.2.1:7"})
	b, name := translatedRig(t, net, 2, "")
	stranger := senderOf(b, b.insert(a.ep.Name()), a, 0)
	c, _ := a.ep.OpenCounter()
	inserted := a.insert(name)
	check(a.ep.SendAfter(fabric.Trigger{Counter: c, Threshold: 1}, nil, fabric.SendOp{To: inserted, Tag: 5}))
	check(b.ep.Recv(nil, fabric.RecvOp{Tag: 5}))
	settle(time.Second, a, b)
	require.Equal(t, inserted, a.ep.current(stranger))
	require.Empty(t, append(a.take(), b.take()...))

	c.Add(1)
	runAll(a, b)
	require.NoError(t, a.one().Err)
	require.NoError(t, b.one().Err)
}
