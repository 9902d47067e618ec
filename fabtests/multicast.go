package fabtests

import (
	"fmt"
	"math/rand/v2"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func multicastCases() []*spec {
	const needs = fabric.Datagram | fabric.Multicast
	return []*spec{
		{name: "multicast/members", guarantee: answerable, variants: defaultSizes, ranks: 3, needs: needs, bare: true, body: overDatagrams(multicastMembers),
			checks: "a send to a group reaches those who have joined it and have not left, tells its sender, and can be answered"},
		{name: "multicast/groups", guarantee: admission, variants: onlyLocal, ranks: 1, needs: needs, bare: true, body: overDatagrams(multicastGroups),
			checks: "groups on one port stay apart, a group's key admits to it, and a wrong join or leave is refused"},
	}
}

// newGroups returns the names of two groups on one port, which no other run is likely to have.
func (r *rank) newGroups() (names [2]fabric.Name) {
	n := share(r, 0, rand.Uint32())
	for i := range names {
		var err error
		names[i], err = fabric.ParseName(fmt.Sprintf("239.%d.%d.%d:%d", 192+i, byte(n), byte(n>>8), 20000+n>>16%10000))
		require.NoError(r, err)
	}
	return names
}

func (n *node) joinGroup(name fabric.Name) fabric.Peer {
	group, err := n.ep.Join(name)
	require.NoError(n.r, err)
	return group
}

func multicastMembers(r *rank) {
	name, size := r.newGroups()[0], r.largestDatagram()
	var group fabric.Peer
	r.both(func() { group = r.insert(name) }, func() { group = r.joinGroup(name) })
	r.meet()
	r.both(func() {
		r.give(group, 1, size)
		r.expect(r.peers[1], 2, 8)
		r.expect(r.peers[2], 2, 8)
	}, func() {
		require.Equal(r, r.other, r.expect(fabric.AnyPeer, 1, size))
		r.give(r.other, 2, 8)
	})
	r.on(2, func() {
		require.NoError(r, r.ep.Leave(group))
		require.ErrorIs(r, r.ep.Send(nil, fabric.SendOp{To: group}), fabric.ErrBadPeer)
	})
	r.on(1, func() {
		r.give(group, 3, 8)
		r.expect(r.peers[1], 3, 8)
	})
	r.on(2, func() { r.joinGroup(name) })
	r.on(0, func() { r.give(group, 4, 8) })
	if r.id != 0 {
		r.expect(r.other, 4, 8)
	}
	r.staysQuiet()
	require.Zero(r, r.ep.Stats().QueuedBytes, "a message came from a group that this rank was not in")
}

func multicastGroups(r *rank) {
	names, other := r.newGroups(), r.open(r.datagrams)
	keyed := names[0].WithKey("key")
	group := r.joinGroup(keyed)
	other.joinGroup(names[1])
	other.give(other.insert(names[1]), 1, 8)
	other.expect(fabric.AnyPeer, 1, 8)
	other.give(other.insert(names[0]), 2, 8)
	other.give(other.insert(keyed), 3, 8)
	r.expect(fabric.AnyPeer, 3, 8)
	require.EqualValues(r, 1, r.ep.Stats().Rejected, "only the datagram without the key")
	require.Zero(r, r.ep.Stats().QueuedBytes)

	_, err := r.ep.Join(keyed)
	require.ErrorIs(r, err, fabric.ErrBusy)
	for _, wrong := range []fabric.Name{{}, other.ep.Name()} {
		_, err = r.ep.Join(wrong)
		require.ErrorIs(r, err, fabric.ErrInvalid)
	}
	_, err = r.open(func(s *settings) { s.domain.Interface = r.job.Host }).ep.Join(keyed)
	require.ErrorIs(r, err, fabric.ErrNotSupported)
	require.ErrorIs(r, r.ep.Leave(r.other), fabric.ErrBadPeer)

	require.NoError(r, r.av.Remove(group)) // which leaves it too
	require.NoError(r, r.ep.Leave(r.joinGroup(keyed)))
}
