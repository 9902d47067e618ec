package faults

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/sockets"
)

// linked returns two hosts whose link is up and has just been used.
func linked(t *testing.T, cfg testenv.NodeConfig) *pair {
	w := twoHosts(t, sockets.Provider())
	if w != nil {
		w.wire()
		w.open(t, sockets.Provider(), cfg)
		w.Ping(w.peer, 8)
	}
	return w
}

func (w *pair) requireTimedOut(t *testing.T, c fabric.Completion) {
	t.Helper()
	require.ErrorIs(t, c.Err, fabric.ErrPeerLost)
	require.ErrorIs(t, c.Err, syscall.ETIMEDOUT)
	require.ErrorContains(t, c.Err, "10.1.0.2")
	require.Equal(t, w.peer, c.Peer)
}

func TestSilenceWithDataInFlight(t *testing.T) {
	w := linked(t, impatient)
	if w == nil {
		return
	}
	w.silence()
	start := time.Now()
	var ops []uint64
	for range 64 {
		ops = append(ops, w.StartSend(w.peer, 5, make([]byte, mib)), w.StartRead(w.peer, w.card.Region, 0, make([]byte, mib)))
	}
	for _, id := range ops {
		w.requireTimedOut(t, w.Await(id))
	}
	require.Less(t, time.Since(start), lossLimit)
	require.Greater(t, time.Since(start), peerTimeout/2)
	require.Equal(t, fabric.LinkDown, w.Link(w.peer).State)

	w.restore()
	w.work(t)
	require.Zero(t, w.Unclaimed())
	require.EqualValues(t, 2, w.Stats().LinksMade)
}

func TestSilenceWhileIdle(t *testing.T) {
	w := linked(t, impatient)
	if w == nil {
		return
	}
	command(w.process, order{To: w.Name(), Watch: true})
	recv := w.StartRecv(w.peer, 1, nil)
	w.silence()
	start := now(t)
	w.requireTimedOut(t, w.Await(recv))
	require.Less(t, now(t)-start, lossLimit, "the side that dialed")
	require.Less(t, testenv.Hear[time.Duration](w.process.Pipe)-start, lossLimit, "the side that accepted")

	w.restore()
	w.work(t)
}

func TestPostsToASilentHostFail(t *testing.T) {
	cfg := impatient
	cfg.Domain.ConnectTimeout = time.Second
	w := twoHosts(t, sockets.Provider())
	if w == nil {
		return
	}
	w.wire()
	w.open(t, sockets.Provider(), cfg)
	w.silence()
	for range 2 {
		start := time.Now()
		w.requireTimedOut(t, w.Await(w.StartSend(w.peer, 1, nil)))
		require.Less(t, time.Since(start), cfg.Domain.ConnectTimeout+time.Second)
	}
	w.restore()
	w.work(t)
}

// The side that has not noticed the silence still holds the old link when the
// other dials anew.
func TestSilenceThatOneSideNotices(t *testing.T) {
	w := twoHosts(t, sockets.Provider())
	if w == nil {
		return
	}
	w.wire()
	w.card = openPeer(w.process, testenv.NodeConfig{Domain: fabric.DomainConfig{PeerTimeout: time.Hour}})
	w.Node = testenv.Open(t, sockets.Provider(), impatient)
	w.ServeEcho()
	w.peer = w.Insert(w.card.Name)
	w.Ping(w.peer, 8)
	command(w.process, order{To: w.Name(), Watch: true})
	w.silence()
	w.requireTimedOut(t, w.Await(w.StartRecv(w.peer, 1, nil)))
	w.restore()
	w.Ping(w.peer, 8)
	testenv.Hear[time.Duration](w.process.Pipe)
	w.work(t)
}

func TestShortSilenceWithDataInFlight(t *testing.T) {
	w := linked(t, impatient)
	if w == nil {
		return
	}
	w.silence()
	pings := []func() error{w.StartPing(w.peer, 8), w.StartPing(w.peer, mib)}
	time.Sleep(peerTimeout / 4)
	require.LessOrEqual(t, w.Unclaimed(), 1, "only the small send can have ended")
	w.restore()
	for _, ping := range pings {
		require.NoError(t, ping())
	}
	time.Sleep(peerTimeout)
	w.work(t)
	require.Zero(t, w.Stats().LinksLost)
}

// The silence covers the moment at which the kernels first probe an idle link.
func TestShortSilenceWhileIdle(t *testing.T) {
	w := linked(t, impatient)
	if w == nil {
		return
	}
	time.Sleep(600 * time.Millisecond)
	w.silence()
	time.Sleep(600 * time.Millisecond)
	w.restore()
	time.Sleep(peerTimeout)
	require.NoError(t, w.Link(w.peer).Err)
	w.work(t)
	require.Zero(t, w.Stats().LinksLost)
}

const (
	floodMessages = 1024
	floodSize     = 8 << 10
)

// flooded stops the peer, and sends it more than the kernels can hold.
func flooded(t *testing.T) (w *pair, pings []func() error) {
	if w = twoHosts(t, sockets.Provider()); w == nil {
		return nil, nil
	}
	w.wire()
	w.here.Sysctl("ipv4/tcp_wmem", "4096 65536 262144")
	w.there.Sysctl("ipv4/tcp_rmem", "4096 65536 262144")
	cfg := impatient
	cfg.Endpoint.Window = 2 * floodMessages * floodSize // so that TCP's window closes first
	w.open(t, sockets.Provider(), cfg)
	w.Ping(w.peer, 8)
	w.process.Stop()
	for range floodMessages {
		pings = append(pings, w.StartPing(w.peer, floodSize))
	}
	return w, pings
}

func TestStoppedReceiverIsOnlySlow(t *testing.T) {
	w, pings := flooded(t)
	if w == nil {
		return
	}
	time.Sleep(2*peerTimeout + time.Second)
	require.Less(t, w.Unclaimed(), floodMessages/2, "the window has not closed")
	require.Zero(t, w.Stats().Rendezvous, "the engine's credit ran out first")
	w.process.Resume()
	for _, ping := range pings {
		require.NoError(t, ping())
	}
	require.Zero(t, w.Stats().LinksLost)
}

func TestSilenceBehindAClosedWindow(t *testing.T) {
	w, pings := flooded(t)
	if w == nil {
		return
	}
	time.Sleep(peerTimeout)
	w.silence()
	start := time.Now()
	for _, ping := range pings {
		require.ErrorIs(t, ping(), syscall.ETIMEDOUT)
	}
	require.Less(t, time.Since(start), lossLimit)
	w.process.Kill()
}

func TestCloseOnASilentLink(t *testing.T) {
	w := linked(t, impatient)
	if w == nil {
		return
	}
	w.silence()
	w.Finish(w.StartSend(w.peer, 1, []byte("never arrives")))
	start := time.Now()
	require.ErrorContains(t, w.Close(), "not all was delivered")
	require.Less(t, time.Since(start), impatient.Domain.Linger+time.Second)
}

// A peer that is stopped before the first contact is only slow as well, whatever
// its other addresses do meanwhile.
func TestStoppedPeerOutlastsTheConnectTimeout(t *testing.T) {
	t.Parallel()
	for name, rule := range map[string]string{"only address": "", "second answers": "accept", "second is silent": "drop"} {
		t.Run(name, func(t *testing.T) {
			w := twoHosts(t, sockets.Provider())
			if w == nil {
				return
			}
			w.wire()
			if rule != "" {
				w.here.Join(w.there, "eth1", "10.2.0.1/24", "10.2.0.2/24")
				w.filter("iifname eth1 " + rule)
			}
			cfg := impatient
			cfg.Domain.ConnectTimeout = time.Second
			w.open(t, sockets.Provider(), cfg)
			w.process.Stop()
			ping := w.StartPing(w.peer, 8)
			time.Sleep(lossLimit)
			w.process.Resume()
			require.NoError(t, ping())
			require.Zero(t, w.Stats().LinksLost)
		})
	}
}
