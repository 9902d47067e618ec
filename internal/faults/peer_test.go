package faults

import (
	"flag"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/auto"
	"github.com/weft-fabric/weft/prov/shm"
	"github.com/weft-fabric/weft/prov/sockets"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, so more can run at once than there are cores.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

var providers = []fabric.Provider{sockets.Provider(), shm.Provider(), auto.Provider()}

func eachProvider(t *testing.T, test func(*testing.T, fabric.Provider)) {
	for _, p := range providers {
		t.Run(p.Name(), func(t *testing.T) {
			t.Parallel()
			test(t, p)
		})
	}
}

const (
	mib         = 1 << 20
	peerTimeout = 2 * time.Second
	lossLimit   = peerTimeout + 2500*time.Millisecond // a probe that follows the peer timeout must go unanswered too
)

// someSizes covers eager messages and announced ones.
var someSizes = []int{0, 8, 5000, 100_000, mib}

var impatient = testenv.NodeConfig{Domain: fabric.DomainConfig{PeerTimeout: peerTimeout, ConnectTimeout: 4 * time.Second, Linger: time.Second}}

// A card is what a peer says of itself once it is open.
type card struct {
	Name   fabric.Name
	Region fabric.Handle // of a MiB
}

// An order has a peer do one thing with the endpoint named To, and say "done".
type order struct {
	To   fabric.Name
	Ping []int // sizes
	// Watch posts a receive from it, and says "done". When that has failed, it
	// says the time.
	Watch bool
	// Parting is the number of messages that it sent before it closed.
	Parting int
}

const partingTag, partingSize = 2, 2000

// playPeer is the role "peer": it takes its settings, serves echoes and a region,
// and follows orders.
func playPeer(t *testing.T, p fabric.Provider) bool {
	return testenv.Role(t, "peer", func(parent *testenv.Pipe) {
		var cfg testenv.NodeConfig
		if !parent.Next(&cfg) {
			return // it only holds a namespace
		}
		n := testenv.Open(t, p, cfg)
		n.ServeEcho()
		parent.Say(card{n.Name(), n.Expose(make([]byte, mib)).Handle()})
		for o := (order{}); parent.Next(&o); o = (order{}) {
			to := n.Insert(o.To)
			n.Ping(to, o.Ping...)
			for i := range o.Parting {
				in := make([]byte, partingSize)
				n.Finish(n.StartRecv(fabric.AnyPeer, partingTag, in))
				testenv.Same(t, testenv.Pattern(uint64(i), partingSize), in)
			}
			if !o.Watch {
				parent.Say("done")
				continue
			}
			recv := n.StartRecv(to, 1, nil)
			parent.Say("done")
			require.ErrorIs(t, n.Await(recv).Err, fabric.ErrPeerLost)
			parent.Say(now(t))
		}
	})
}

// now reads a clock that all processes share, and that does not jump.
func now(t *testing.T) time.Duration {
	var ts unix.Timespec
	require.NoError(t, unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts))
	return time.Duration(ts.Nano())
}

func openPeer(p *testenv.Process, cfg testenv.NodeConfig) card {
	p.Say(cfg)
	return testenv.Hear[card](p.Pipe)
}

func command(p *testenv.Process, o order) {
	p.Say(o)
	testenv.Hear[string](p.Pipe)
}

// A pair is a node here, and a peer on a second host.
type pair struct {
	*testenv.Node
	here, there testenv.Host
	process     *testenv.Process
	card        card
	peer        fabric.Peer
}

// twoHosts starts the second host, with no link yet. It returns nil in a process
// that has done its part in the test.
func twoHosts(t *testing.T, p fabric.Provider) *pair {
	t.Parallel()
	if playPeer(t, p) || !testenv.Isolate(t) {
		return nil
	}
	w := &pair{here: testenv.Here(t)}
	w.process, w.there = testenv.StartHost(t, "peer")
	return w
}

func (w *pair) wire() { w.here.Join(w.there, "eth0", "10.1.0.1/24", "10.1.0.2/24") }

func (w *pair) open(t *testing.T, p fabric.Provider, cfg testenv.NodeConfig) {
	w.card = openPeer(w.process, cfg)
	w.Node = testenv.Open(t, p, cfg)
	w.ServeEcho()
	w.peer = w.Insert(w.card.Name)
}

// filter has both hosts apply a rule to what comes in. Dropping on the way out
// would tell the sender.
func (w *pair) filter(rule string) {
	for _, h := range []testenv.Host{w.here, w.there} {
		h.NFT("add table inet faults", "add chain inet faults in { type filter hook input priority 0; }",
			"add rule inet faults in iifname != lo "+rule)
	}
}

func (w *pair) silence() { w.filter("drop") }

func (w *pair) restore() {
	w.here.NFT("delete table inet faults")
	w.there.NFT("delete table inet faults")
}

// work checks messages from both sides, and remote accesses.
func (w *pair) work(t *testing.T) {
	t.Helper()
	w.Ping(w.peer, someSizes...)
	command(w.process, order{To: w.Name(), Ping: someSizes})
	out, in := testenv.Pattern(7, 300_000), make([]byte, 300_000)
	w.Finish(w.StartWrite(w.peer, w.card.Region, 8, out))
	w.Finish(w.StartRead(w.peer, w.card.Region, 8, in))
	testenv.Same(t, out, in)
}
