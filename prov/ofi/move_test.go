//go:build ofi && cgo

package ofi

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// long is more than the parts that can be under way at once.
const long = 32 * mib

func TestLargeTransfersAreReadsAndWrites(t *testing.T) {
	for _, mimic := range []string{"", "all"} {
		t.Setenv("WEFT_OFI_MIMIC", mimic)
		t.Run(mimic, transferLarge)
	}
}

func transferLarge(t *testing.T) {
	a, b, to := pair(t, overTCP)
	a.Ping(to, mib)
	memory, back := make([]byte, 3*mib), make([]byte, 2*mib)
	region := b.Expose(memory).Handle()
	a.Finish(a.StartWrite(to, region, 5, testenv.Pattern(1, len(back))))
	a.Finish(a.StartRead(to, region, 5, back))
	testenv.Same(t, testenv.Pattern(1, len(back)), back)
	for _, name := range []string{"ofi.pulls", "ofi.reads", "ofi.writes"} {
		require.EqualValues(t, 1, a.Count(name), name)
	}
	require.Zero(t, b.Count("ofi.cuts"))
}

// halfway waits until the first byte of a long transfer has been moved.
func halfway(n *testenv.Node, into []byte) {
	n.Until("the transfer to begin", func() bool { return into[0] != 0 })
}

func ones() []byte { return bytes.Repeat([]byte{1}, long) }

func TestPausedSenderDoesNotPinAReceive(t *testing.T) {
	server, paused, _, toServer := manualPair(t)
	other := testenv.Open(t, New(overTCP), testenv.NodeConfig{})
	buf := make([]byte, long)
	send, recv := paused.StartSend(toServer, 1, ones()), server.StartRecv(fabric.AnyPeer, 1, buf)
	halfway(server, buf)
	server.Others = nil
	other.StartSend(other.Insert(server.Name()), 1, []byte("x"))
	require.Equal(t, 1, server.Await(recv).Len)

	server.Others = []*testenv.Node{paused}
	server.Finish(server.StartRecv(fabric.AnyPeer, 1, buf))
	paused.Finish(send)
	testenv.Same(t, ones(), buf)
}

func TestCancelledPullLeavesItsBufferAlone(t *testing.T) {
	receiver, sender, from, to := manualPair(t)
	buf, again := make([]byte, long), make([]byte, long)
	send, recv := sender.StartSend(to, 1, ones()), receiver.StartRecv(from, 1, buf)
	halfway(receiver, buf)
	receiver.Others = nil
	require.NoError(t, receiver.Cancel(recv))
	require.ErrorIs(t, receiver.Await(recv).Err, fabric.ErrCanceled)
	clear(buf)

	receiver.Others = []*testenv.Node{sender}
	receiver.Finish(receiver.StartRecv(from, 1, again))
	sender.Finish(send)
	testenv.Same(t, ones(), again)
	testenv.Same(t, make([]byte, long), buf)
}

func TestCancelledSendIsReadNoFurther(t *testing.T) {
	receiver, sender, from, to := manualPair(t)
	message, buf := ones(), make([]byte, long)
	send, recv := sender.StartSend(to, 1, message), receiver.StartRecv(from, 1, buf)
	halfway(receiver, buf)
	sender.Others = nil
	require.NoError(t, sender.Cancel(send))
	require.ErrorIs(t, sender.Await(send).Err, fabric.ErrCanceled)
	require.EqualValues(t, 1, sender.Count("ofi.cuts"))
	copy(message, bytes.Repeat([]byte{2}, long))

	// The next message goes through a new window.
	sender.Others = []*testenv.Node{receiver}
	next := testenv.Pattern(1, mib)
	sender.Finish(sender.StartSend(to, 1, next))
	require.Equal(t, mib, receiver.Await(recv).Len)
	testenv.Same(t, next, buf[:mib])
	require.NotContains(t, string(buf[mib:]), "\x02")
	require.EqualValues(t, 1, receiver.Count("ofi.pulls"))
	require.Zero(t, sender.Stats().LinksLost)
}

func TestCancelledWriteLandsBeforeLaterOnes(t *testing.T) {
	a, target, to, _ := manualPair(t)
	memory := make([]byte, long)
	region := target.Expose(memory).Handle()
	write := a.StartWrite(to, region, 0, ones())
	halfway(a, memory)
	a.Others = nil
	require.NoError(t, a.Cancel(write))
	require.ErrorIs(t, a.Await(write).Err, fabric.ErrUnconfirmed)

	// One short write for each part that may be under way, in frames.
	var later []uint64
	for at := uint64(stagedPart - 1); at < long; at += stagedPart {
		later = append(later, a.StartWrite(to, region, at, []byte{2}))
	}
	a.Others = []*testenv.Node{target}
	a.Finish(later...)
	back := make([]byte, long)
	a.Finish(a.StartRead(to, region, 0, back))
	require.Equal(t, len(later), bytes.Count(back, []byte{2}))
}

func TestClosingARegionStopsAWrite(t *testing.T) {
	a, target, to, _ := manualPair(t)
	memory := make([]byte, long)
	region := target.Expose(memory)
	write := a.StartWrite(to, region.Handle(), 0, ones())
	halfway(a, memory)
	require.NoError(t, region.Close())
	clear(memory)
	require.ErrorIs(t, a.Await(write).Err, fabric.ErrBadKey)
	testenv.Same(t, make([]byte, long), memory)
	require.EqualValues(t, 1, target.Count("ofi.cuts"))
}

func TestWaitForAPausedSenderTakesEverLongerNaps(t *testing.T) {
	t.Setenv("WEFT_OFI_MIMIC", "no-descriptor")
	sender := testenv.Open(t, New(overTCP), testenv.NodeConfig{CQ: fabric.CQConfig{ManualProgress: true}})
	receiver := testenv.Open(t, New(overTCP), testenv.NodeConfig{})
	to := sender.Insert(receiver.Name())
	sender.Finish(sender.StartSend(to, 0, nil))
	refused := receiver.Count("ofi.refused")
	recv, send := receiver.StartRecv(fabric.AnyPeer, 1, make([]byte, long)), sender.StartSend(to, 1, ones())
	sender.Until("a read to wait for its connection", func() bool { return receiver.Count("ofi.refused") > refused || receiver.Count("ofi.pulls") > 0 })

	naps := receiver.Count("ofi.naps")
	time.Sleep(300 * time.Millisecond) // the pause
	require.Less(t, receiver.Count("ofi.naps")-naps, uint64(200))
	sender.Finish(send)
	receiver.Finish(recv)
}

// The receiver gives a pull up between its last byte and the verdict, and the sender then cancels too.
func TestMessageCancelledOnBothSidesIsNotLostInSilence(t *testing.T) {
	receiver, sender, from, to := manualPair(t)
	buf := make([]byte, stagedPart+1)
	warm := sender.StartSend(to, 1, make([]byte, len(buf)))
	receiver.Finish(receiver.StartRecv(from, 1, buf))
	sender.Finish(warm)
	send := sender.StartSend(to, 1, ones()[:len(buf)])
	receiver.Arrived(from, 1)
	recv := receiver.StartRecv(from, 1, buf)
	receiver.Others, sender.Others = nil, nil
	require.NoError(t, receiver.Cancel(recv))
	for end := time.Now().Add(10 * time.Millisecond); (buf[0] == 0 || buf[len(buf)-1] == 0) && time.Now().Before(end); { // within the cancel's grace
		require.NoError(t, errors.Join(sender.Progress(), receiver.Progress()))
	}
	received := receiver.Await(recv).Err == nil
	_ = sender.Cancel(send) // it may have ended
	sent := sender.Await(send).Err == nil

	receiver.Others, sender.Others = []*testenv.Node{sender}, []*testenv.Node{receiver}
	for range 2 { // round trips, by which all is settled
		sender.Finish(sender.StartSend(to, 2, nil))
		receiver.Finish(receiver.StartRecv(from, 2, nil), receiver.StartSend(from, 2, nil))
		sender.Finish(sender.StartRecv(to, 2, nil))
	}
	_, waits, err := receiver.Peek(fabric.RecvOp{Tag: 1})
	require.NoError(t, err)
	if err := sender.Flush(t.Context(), to); sent && !received && !waits {
		require.ErrorIs(t, err, fabric.ErrUndelivered)
	}
}
