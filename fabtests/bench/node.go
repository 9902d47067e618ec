package bench

import (
	"errors"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
)

// Config configures a node.
type Config struct {
	// Listen is a well-known host:port to serve on. Without it the node has an
	// ephemeral name.
	Listen string
	// Blocking uses the library the default way: automatic progress, safe for
	// many goroutines, and waiting in [fabric.CQ.Wait]. Otherwise the node promises
	// one goroutine, makes progress by itself, and polls.
	Blocking bool
	// Connected measures over a connection. Both nodes must agree in it.
	Connected bool
	// Datagram sends the payload as datagrams, and Multicast as datagrams to a group. Both
	// nodes must agree in them. They have only the tests Latency, Rate and Bandwidth.
	Datagram, Multicast bool
	// Dropped, if set, learns from [Node.Serve] why it gave up on a client.
	Dropped func(error)
}

// A Node is one end of measurements. Its calls must not overlap.
type Node struct {
	cfg        Config
	domain     fabric.Domain
	cq         fabric.CQ
	addresses  fabric.AddressVector
	ep         fabric.Endpoint
	injectSize int
	crowded    bool // there is one CPU, which the other node may need too
	pinned     bool // the process keeps to one CPU

	done     [window]fabric.Completion
	contexts uint64              // the last one given out
	requests []fabric.Completion // of clients that await their turn
	posted   int                 // receives for more of them

	connections map[fabric.Peer]fabric.Peer // by server
}

// Open opens a node, in a domain of its own.
func Open(info fabric.Info, cfg Config) (*Node, error) {
	domain, err := info.Open()
	if err != nil {
		return nil, err
	}
	n := &Node{cfg: cfg, domain: domain, injectSize: info.Limits.InjectSize, crowded: runtime.NumCPU() == 1, contexts: contextJunk}
	n.connections = map[fabric.Peer]fabric.Peer{}
	var cpus unix.CPUSet
	n.pinned = unix.SchedGetaffinity(0, &cpus) == nil && cpus.Count() == 1
	if err := n.open(); err != nil {
		return nil, errors.Join(err, domain.Close())
	}
	return n, nil
}

func (n *Node) open() (err error) {
	var queue fabric.CQConfig
	if !n.cfg.Blocking {
		queue.ManualProgress, queue.SingleGoroutine = true, true
	}
	if n.cq, err = n.domain.OpenCQ(queue); err != nil {
		return err
	}
	if n.addresses, err = n.domain.OpenAddressVector(); err != nil {
		return err
	}
	n.ep, err = n.domain.OpenEndpoint(fabric.EndpointConfig{CQ: n.cq, Addresses: n.addresses, Listen: n.cfg.Listen, ReportLoss: true, Connected: n.cfg.Connected})
	return err
}

// Name is what a client gives to [Node.Measure], to reach this node.
func (n *Node) Name() fabric.Name { return n.ep.Name() }

// Close closes the node's domain.
func (n *Node) Close() error { return n.domain.Close() }

// Limits on waiting for the other node, with no completion.
const (
	// yieldLimit is when a node that is not pinned starts to offer its CPU.
	yieldLimit = 50 * time.Microsecond
	// napLength is the longest that a node sleeps without looking round.
	napLength = time.Second
	// pollLimit ends polling. It is long, since sleeping allocates, and an
	// emulated device may take seconds over one window.
	pollLimit = 15 * time.Second
	// turnLimit is how long a silent client keeps a server from one that waits.
	turnLimit = 5 * time.Second
	// silenceLimit is how long anyone waits, also a client for its turn.
	silenceLimit = time.Minute
)
