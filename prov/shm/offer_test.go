package shm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/util/engine"
)

// pulledSize always goes by a pull, of many steps.
const pulledSize = 32 * pullStep

// startPull posts a receive, and lets it pull a part of the message.
func (o *offers) startPull(t *testing.T) (recv uint64) {
	recv = o.receiver.StartRecv(fabric.AnyPeer, 1, o.in)
	require.NoError(t, o.receiver.Progress())
	skipIfDenied(t, o.receiver)
	require.Len(t, o.link.pulls, 1)
	require.Positive(t, o.link.pulled)
	return recv
}

// cancelAlone cancels the send while the receiver is paused, and overwrites its buffer.
func (o *offers) cancelAlone(t *testing.T) error {
	others := o.sender.Others
	o.sender.Others = nil
	require.NoError(t, o.sender.Cancel(o.send))
	err := o.sender.Await(o.send).Err
	clear(o.out)
	o.sender.Others = others
	return err
}

func TestOfferRevokedDuringAPull(t *testing.T) {
	for name, beforeTheAbort := range map[string]func(*link){
		"the abort stops it": func(*link) {},
		"it ends first": func(l *link) {
			for len(l.pulls) > 0 {
				l.pull() // nothing else runs, with manual progress
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			o := offerBothWays(t, pulledSize)
			recv := o.startPull(t)
			require.ErrorIs(t, o.cancelAlone(t), fabric.ErrCanceled)
			beforeTheAbort(o.link)

			next := testenv.Pattern(2, pulledSize)
			o.sender.Finish(o.sender.StartSend(o.toReceiver, 1, next))
			o.receiver.Finish(recv)
			testenv.Same(t, next, o.in)
			require.EqualValues(t, 1, o.receiver.Count("shm.pulls"))
		})
	}
}

func TestAnOfferThatWasPulledCannotBeRevoked(t *testing.T) {
	o := offerBothWays(t, pulledSize)
	o.startPull(t)
	key := o.link.pulls[0].Key
	sender := &link{offers: offerTable{own: o.link.offers.theirs}} // its view of the segment
	for len(o.link.pulls) > 0 {
		key = append([]byte(nil), key...) // the transfer's own ends with it
		require.NoError(t, o.receiver.Progress())
	}
	require.Equal(t, engine.Pulled, sender.TryRevoke(key))
	require.NoError(t, o.cancelAlone(t))
}

func TestStopLeavesOtherPullsWhole(t *testing.T) {
	for stopped := range 2 {
		o := offerBothWays(t, pulledSize)
		outs, ins := [][]byte{o.out, testenv.Pattern(2, pulledSize)}, [][]byte{o.in, make([]byte, pulledSize)}
		second := o.sender.StartSend(o.toReceiver, 2, outs[1])
		o.receiver.Arrived(fabric.AnyPeer, 2)
		recvs := []uint64{o.startPull(t), o.receiver.StartRecv(fabric.AnyPeer, 2, ins[1])}

		transfer := o.link.pulls[stopped]
		require.True(t, o.link.Stop(transfer))
		clear(ins[stopped])
		o.receiver.Finish(recvs[1-stopped])
		testenv.Same(t, outs[1-stopped], ins[1-stopped])
		testenv.Same(t, make([]byte, pulledSize), ins[stopped])

		o.link.Start(transfer) // its offer still stands
		o.receiver.Finish(recvs[stopped])
		testenv.Same(t, outs[stopped], ins[stopped])
		o.sender.Finish(o.send, second)
		require.EqualValues(t, 2, o.receiver.Count("shm.pulls"))
	}
}

func TestMoreOffersThanWords(t *testing.T) {
	const messages = maxOffers + 10
	cfg, s := manual, new(spy)
	cfg.Endpoint = fabric.EndpointConfig{Depth: 2 * messages, EagerLimit: 1}
	sender, receiver := s.open(t, cfg), testenv.Open(t, Provider(), cfg)
	to, _ := connect(sender, receiver)
	table := &s.port.links[0].value.offers
	for range 2 { // the words are used again
		var sends, recvs []uint64
		var ins [][]byte
		for i := range uint64(messages) {
			sends = append(sends, sender.StartSend(to, i, testenv.Pattern(i, pullSize)))
		}
		require.Equal(t, maxOffers, table.used-len(table.free))
		receiver.Arrived(fabric.AnyPeer, messages-1)
		for i := range uint64(messages) {
			ins = append(ins, make([]byte, pullSize))
			recvs = append(recvs, receiver.StartRecv(fabric.AnyPeer, i, ins[i]))
		}
		receiver.Finish(recvs...)
		sender.Finish(sends...)
		for i, in := range ins {
			testenv.Same(t, testenv.Pattern(uint64(i), pullSize), in)
		}
		require.Len(t, table.free, maxOffers)
	}
}

func TestAScribbledTokenLeavesTheMessageToTheRing(t *testing.T) {
	for _, midway := range []bool{false, true} {
		o := offerBothWays(t, pulledSize)
		var recv uint64
		if midway {
			recv = o.startPull(t)
		}
		o.link.offers.theirs[0].Store(^uint64(0))
		if !midway {
			recv = o.receiver.StartRecv(fabric.AnyPeer, 1, o.in)
		}
		o.receiver.Finish(recv)
		o.sender.Finish(o.send)
		testenv.Same(t, o.out, o.in)
		require.Zero(t, o.receiver.Count("shm.pulls"))
	}
}

func TestATokenBeyondTheWordsDoesNotStand(t *testing.T) {
	words := new(offerWords)
	for index := range token(256) {
		require.False(t, words.stands(1<<8|index))
	}
}

// Once a link is down, what the peer has not read is outstanding, to the byte.
func TestOutstanding(t *testing.T) {
	for _, unread := range [][]int{nil, {0}, {8, 100, 5000}} {
		s := new(spy)
		sender, receiver := s.open(t, manual), testenv.Open(t, Provider(), manual)
		to, _ := connect(sender, receiver)
		pass(t, sender, receiver, to, 3000)
		sender.Others = nil
		l, want := s.port.links[0].value, 0
		for _, size := range unread {
			sender.Finish(sender.StartSend(to, 1, make([]byte, size)))
			want += frameHeader + size
		}
		require.Zero(t, l.Outstanding(), "the ring is on the peer's host")
		l.dead = true
		require.Equal(t, want, l.Outstanding())
		l.dead = false
	}
}
