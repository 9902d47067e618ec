package faults

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/auto"
	"github.com/weft-fabric/weft/prov/sockets"
)

// eachOutage runs a test for each way to cut two hosts apart. During waits for so long with the cut made.
func eachOutage(t *testing.T, test func(t *testing.T, w *pair, during func(time.Duration, func()))) {
	t.Parallel()
	for name, cut := range map[string]func(*pair) (mend func()){
		"dropped": func(w *pair) func() { w.silence(); return w.restore },
		"down here": func(w *pair) func() {
			w.here.IP("link set eth0 down")
			return func() { w.here.IP("link set eth0 up") }
		},
		"rejected": func(w *pair) func() {
			w.filter("meta l4proto tcp reject with icmpx host-unreachable")
			return w.restore
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := twoHosts(t, auto.Provider())
			if w == nil {
				return
			}
			w.wire()
			test(t, w, func(d time.Duration, begin func()) {
				end := time.Now().Add(d)
				mend := cut(w)
				begin()
				time.Sleep(time.Until(end))
				mend()
			})
		})
	}
}

func TestOutageOfNearlyThePeerTimeout(t *testing.T) {
	const timeout = 3 * time.Second
	eachOutage(t, func(t *testing.T, w *pair, during func(time.Duration, func())) {
		cfg := testenv.NodeConfig{Domain: fabric.DomainConfig{PeerTimeout: timeout}}
		w.open(t, auto.Provider(), cfg)
		idle, fresh := testenv.Open(t, auto.Provider(), cfg), testenv.Open(t, auto.Provider(), cfg)
		w.Ping(w.peer, 8)
		idle.Ping(idle.Insert(w.card.Name), 8)
		time.Sleep(800 * time.Millisecond) // so that the outage starts just before the first probe

		var inFlight, firstContact func() error
		during(timeout*5/6, func() {
			inFlight, firstContact = w.StartPing(w.peer, 8), fresh.StartPing(fresh.Insert(w.card.Name), 8)
		})
		require.NoError(t, inFlight())
		require.NoError(t, firstContact())
		idle.Ping(idle.Insert(w.card.Name), 8)
		require.Zero(t, w.Stats().LinksLost+idle.Stats().LinksLost)
	})
}

func TestOutageBeyondTheDefaultConnectTimeout(t *testing.T) {
	w := twoHosts(t, sockets.Provider())
	if w == nil {
		return
	}
	w.wire()
	w.open(t, sockets.Provider(), testenv.NodeConfig{})
	w.silence()
	ping := w.StartPing(w.peer, 8)
	time.Sleep(11 * time.Second)
	w.restore()
	require.NoError(t, ping())
}

// The acceptor gives the handshake up during the outage.
func TestOutageInTheHandshake(t *testing.T) {
	w := twoHosts(t, sockets.Provider())
	if w == nil {
		return
	}
	w.wire()
	const brief = 100 * time.Millisecond
	w.card = openPeer(w.process, testenv.NodeConfig{Domain: fabric.DomainConfig{ConnectTimeout: brief, Linger: brief}})
	n := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	w.filter("tcp flags & (psh | fin) != 0 drop") // so the connection is made, and carries nothing
	ping := n.StartPing(n.Insert(w.card.Name), 8)
	time.Sleep(1100 * time.Millisecond)
	w.there.NFT("delete table inet faults") // the hello is answered by a reset, ahead of the refusal
	time.Sleep(1100 * time.Millisecond)
	w.here.NFT("delete table inet faults")
	require.NoError(t, ping())
}

func TestUnreachableHostIsGivenUp(t *testing.T) {
	w := twoHosts(t, sockets.Provider())
	if w == nil {
		return
	}
	w.wire()
	const timeout = 500 * time.Millisecond
	w.open(t, sockets.Provider(), testenv.NodeConfig{Domain: fabric.DomainConfig{ConnectTimeout: timeout}})
	w.here.IP("link set eth0 down")
	start := time.Now()
	require.ErrorIs(t, w.Await(w.StartSend(w.peer, 1, nil)).Err, syscall.ENETUNREACH)
	require.GreaterOrEqual(t, time.Since(start), timeout)
	require.Less(t, time.Since(start), timeout+time.Second)
}

// crowd starts pings from more endpoints than a backlog of 1 holds.
func crowd(t *testing.T, p fabric.Provider, to fabric.Name) (pings []func() error) {
	const timeout = 300 * time.Millisecond
	for range 5 {
		n := testenv.Open(t, p, testenv.NodeConfig{Domain: fabric.DomainConfig{ConnectTimeout: timeout, PeerTimeout: timeout}})
		pings = append(pings, n.StartPing(n.Insert(to), 8))
	}
	time.Sleep(4 * timeout)
	return pings
}

func TestStoppedPeerWithAFullBacklog(t *testing.T) {
	t.Parallel()
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		if playPeer(t, p) || !testenv.Isolate(t) {
			return
		}
		testenv.Here(t).Sysctl("core/somaxconn", "1")
		for _, listen := range []string{"", "127.0.0.1:7000", "[::1]:7000"} {
			peer := testenv.Start(t, "peer")
			name := openPeer(peer, testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Listen: listen}}).Name
			peer.Stop()
			pings := crowd(t, p, name)
			peer.Resume()
			for _, ping := range pings {
				require.NoError(t, ping())
			}
			peer.Kill()
		}
	})
}

func TestFullBacklogOnAnotherHostIsNamed(t *testing.T) {
	w := twoHosts(t, sockets.Provider())
	if w == nil {
		return
	}
	w.wire()
	w.there.Sysctl("core/somaxconn", "1")
	w.open(t, sockets.Provider(), impatient)
	w.process.Stop()
	pings := crowd(t, sockets.Provider(), w.card.Name)
	require.ErrorContains(t, pings[len(pings)-1](), "backlog")
	w.process.Kill()
}

func TestFirewallOnThisHostIsNoBacklog(t *testing.T) {
	t.Parallel()
	if !testenv.Isolate(t) {
		return
	}
	server := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{})
	testenv.Here(t).NFT("add table inet faults", "add chain inet faults in { type filter hook input priority 0; policy drop; }")
	n := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{Domain: fabric.DomainConfig{ConnectTimeout: 200 * time.Millisecond}})
	nobody, err := fabric.ParseName("127.0.0.1:7000")
	require.NoError(t, err)
	for _, name := range []fabric.Name{server.Name(), nobody} {
		require.ErrorIs(t, n.Await(n.StartSend(n.Insert(name), 1, nil)).Err, syscall.ETIMEDOUT)
	}
}
