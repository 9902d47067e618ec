package engine

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

const modelBacklog = 3

func connectedRig(t *testing.T, net *simNet) *rig {
	return newRig(t, net, fabric.DomainConfig{}, fabric.EndpointConfig{Connected: true, Backlog: modelBacklog})
}

// A modelEnd is what a program has seen of one connection.
type modelEnd struct {
	id                byte // the private data of its request
	awaits            fabric.Op
	unanswered, freed bool
	ended             bool
}

// A modelSide is an endpoint that both dials and listens.
type modelSide struct {
	*rig
	other fabric.Peer
	ends  map[fabric.Peer]*modelEnd
	sends int // that have not ended
}

// TestConnectionsFollowTheirModel makes random calls while links break. Each request must
// show at most once, each event exactly once and in its turn, and nothing may be left over.
func TestConnectionsFollowTheirModel(t *testing.T) {
	seen := map[string]int{}
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { followConnections(t, newSimNet(seed), seen) })
	}
	for _, what := range []string{"connect true", "connect false", "shutdown true", "shutdown false", "recv true", "send false", "full backlog"} {
		require.Positive(t, seen[what], "no seed reached %q", what)
	}
}

func followConnections(t *testing.T, net *simNet, seen map[string]int) {
	net.pipe, net.jitter, net.decoy = pick(net, 13, 100, 1<<16), net.oneIn(2), net.oneIn(4)
	a, b := connectedRig(t, net), connectedRig(t, net)
	if net.decoy && net.oneIn(2) { // a second way to b, by which a broken request could come again
		net.ports["nowhere"] = b.port
	}
	sides := []*modelSide{
		{rig: a, other: a.insert(b.ep.Name()), ends: map[fabric.Peer]*modelEnd{}},
		{rig: b, other: b.insert(a.ep.Name()), ends: map[fabric.Peer]*modelEnd{}},
	}
	requested := map[byte]bool{}
	for id := range byte(200) {
		s := pick(net, sides...)
		s.step(id)
		if len(net.wires) > 0 && net.oneIn(25) {
			pick(net, net.wires...).cut()
		}
		for range net.rng.IntN(4) {
			net.now += time.Millisecond
			runRound(a, b)
		}
		s.observe(requested, seen)
	}
	settle(time.Second, a, b)
	for _, s := range sides {
		s.observe(requested, seen)
		s.close()
		s.observe(requested, seen)
		for h, e := range s.ends {
			require.Zero(t, e.awaits, "%v never had its event", h)
		}
		strangers, holds := s.av.table.Audit()
		require.Zero(t, s.sends+len(strangers)+holds+s.ep.setup.numIncoming)
		require.True(t, s.ep.conns.Empty())
	}
}

func (s *modelSide) step(id byte) {
	live := slices.DeleteFunc(slices.Sorted(maps.Keys(s.ends)), func(h fabric.Peer) bool { return s.ends[h].freed })
	if len(live) == 0 || s.net.oneIn(6) {
		h, err := s.ep.Connect(s.other, []byte{id})
		check(err)
		require.Nil(s.t, s.ends[h], "a handle was given twice")
		s.ends[h] = &modelEnd{id: id, awaits: fabric.OpConnect}
		return
	}
	h := pick(s.net, live...)
	switch e, step := s.ends[h], s.net.rng.IntN(10); {
	case e.unanswered && step < 6:
		check(s.ep.Accept(h, []byte{e.id}))
		e.unanswered, e.awaits = false, fabric.OpConnect
	case e.unanswered && step == 6:
		check(s.ep.Reject(h, nil))
		e.unanswered, e.freed = false, true
	case step == 7 || e.ended && step < 5:
		check(s.ep.Shutdown(h))
		e.unanswered, e.freed = false, true
	case step == 8 && s.net.oneIn(3):
		check(s.ep.Disconnect(h))
	default:
		s.sends++
		var late uint64
		if e.ended {
			late = 1
		}
		check(s.ep.Send(nil, fabric.SendOp{To: h, Tag: uint64(e.id), Context: late}))
		check(s.ep.Recv(nil, fabric.RecvOp{From: h, Ignore: ^uint64(0)}))
	}
}

func (s *modelSide) observe(requested map[byte]bool, seen map[string]int) {
	for _, c := range s.take() {
		seen[fmt.Sprint(c.Op, " ", c.Err == nil)]++
		switch e := s.ends[c.Peer]; c.Op {
		case fabric.OpConnectRequest:
			require.Nil(s.t, e, "a handle was given twice")
			private, err := s.ep.PrivateData(c.Peer)
			check(err)
			require.False(s.t, requested[private[0]], "a request came twice")
			requested[private[0]], s.ends[c.Peer] = true, &modelEnd{id: private[0], unanswered: true}
		case fabric.OpConnect, fabric.OpShutdown:
			require.Equal(s.t, e.awaits, c.Op)
			e.awaits, e.ended = 0, true
			if c.Op == fabric.OpConnect && c.Err == nil {
				e.awaits, e.ended = fabric.OpShutdown, false
			}
		case fabric.OpSend:
			s.sends--
			require.False(s.t, c.Context == 1 && c.Err == nil, "a send succeeded after the end")
		default:
			require.True(s.t, c.Err != nil || c.Tag == uint64(e.id), "a message crossed to another connection")
		}
	}
	unanswered := 0
	for _, e := range s.ends {
		if e.unanswered {
			unanswered++
		}
	}
	require.LessOrEqual(s.t, unanswered, modelBacklog)
	require.Equal(s.t, unanswered, s.ep.setup.unanswered)
	if unanswered == modelBacklog {
		seen["full backlog"]++
	}
}

func TestConnectionsRefuseVersion1(t *testing.T) {
	net := newSimNet(1)
	listener, old := connectedRig(t, net), plainRig(t, net)
	old.ep.identity.Newest = handshake.Version1

	_, err := listener.ep.Connect(listener.insert(old.ep.Name()), nil)
	check(err)
	check(old.ep.Send(nil, fabric.SendOp{To: old.insert(listener.ep.Name())}))
	settle(time.Second, listener, old)
	c := listener.one()
	require.ErrorIs(t, c.Err, fabric.ErrNotAdmitted)
	require.ErrorContains(t, c.Err, "older release of weft, which has no connected endpoints")
	require.ErrorContains(t, old.one().Err, "version of the protocol")
	require.Contains(t, listener.log.String(), errWantsOrdinary.Error())
}

func TestTooMuchPrivateDataRaisesNoRequest(t *testing.T) {
	net := newSimNet(1)
	a, b := connectedRig(t, net), connectedRig(t, net)
	h, err := a.ep.Connect(a.insert(b.ep.Name()), nil)
	check(err)
	a.ep.linkOf(h).setup.search.remote.Private = make([]byte, handshake.MaxPrivate+1)
	runAll(a, b)
	require.ErrorIs(t, a.one().Err, fabric.ErrPeerLost)
	require.Empty(t, b.take())
	require.Contains(t, b.log.String(), "too much private data")
}

func TestARequestWaitsForAnyTime(t *testing.T) {
	net := newSimNet(1)
	a, b := connectedRig(t, net), connectedRig(t, net)
	_, err := a.ep.Connect(a.insert(b.ep.Name()), nil)
	check(err)
	runAll(a, b)
	net.now += time.Hour
	runAll(a, b)
	check(b.ep.Accept(b.one().Peer, nil))
	runAll(a, b)
	require.NoError(t, a.one().Err)
}
