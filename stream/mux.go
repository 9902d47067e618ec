package stream

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/request"
)

// A Mux carries any number of connections, dialed and accepted, on one channel
// of an endpoint. It is safe for use from many goroutines.
type Mux struct {
	cfg    Config
	ep     fabric.Endpoint
	av     fabric.AddressVector
	domain fabric.Domain // set if the mux owns it
	addr   Addr
	bound  netip.AddrPort // its address, if it listens on only one

	single      bool // it is for one dial
	ownsPort    bool // so the port is open only while there is, or has not yet been, a listener
	detoursLeft int  // see successor.go
	detouring   sync.Mutex
	detour      *Mux // guarded by detouring, which is taken before mu

	// mu guards the rest, and all of the listener and the connections. It is
	// held across posts, and never across progress.
	mu       sync.Mutex
	ch       fabric.Channel
	remotes  map[fabric.Peer]*remote
	conns    int // in all remotes
	listener *listener
	givenUp  bool                     // its address
	dialers  map[netip.AddrPort]*Conn // accepted connections, by their remote address
	lastID   connID
	users    int   // the opener, the listener, and connections that were handed out
	closed   bool  // Close has begun
	dead     error // why the channel is of no more use

	slots [receiveSlots][]byte // chunks for receives, by context

	// transmits says that the provider has [fabric.Transmitted]. See delivery.go.
	transmits  bool
	unreported int   // connections that have an unreported loss
	lastCut    error // the latest such loss

	// Posts with Detach name these. Nobody waits for them: the completions go to
	// the handler.
	sendRoom, recvRoom fabric.Request

	sends    sendTable
	losses   map[uint64][]*Conn // see lose
	lastLoss uint64
	waiting  int // goroutines in wait
	posted   int // frames since the last progress call
	closer   waiter
}

// NewMux opens a mux on the caller's endpoint, whose address vector is av. The
// endpoint must have automatic progress, and not SingleGoroutine. A name that
// the mux dials stays in av until its link goes down.
func NewMux(ep fabric.Endpoint, av fabric.AddressVector, cfg Config) (*Mux, error) {
	if ep == nil || av == nil {
		return nil, fmt.Errorf("%w: a mux needs an endpoint and its address vector", fabric.ErrInvalid)
	}
	cfg, err := cfg.complete()
	if err != nil {
		return nil, err
	}
	m := &Mux{
		cfg: cfg, ep: ep, av: av, addr: Addr{Name: ep.Name()}, users: 1,
		lastID:  connID(rand.Uint64()), // unlike those of an earlier mux at this address
		remotes: map[fabric.Peer]*remote{},
		dialers: map[netip.AddrPort]*Conn{},
		losses:  map[uint64][]*Conn{},
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ch, err = request.OpenChannel(ep, fabric.ChannelConfig{Number: cfg.Channel, Handler: m.complete, ReportLoss: true, Expendable: true})
	if err != nil {
		return nil, err
	}
	for _, room := range []*fabric.Request{&m.sendRoom, &m.recvRoom} {
		if *room, err = m.ch.NewRequest(); err != nil {
			return nil, errors.Join(err, m.ch.Close())
		}
	}
	m.transmits = !request.Adapted(m.ch)
	for slot := range m.slots {
		m.slots[slot] = newChunk()
		m.postReceive(slot)
	}
	return m, nil
}

// Addr returns the endpoint's address, which is an [Addr].
func (m *Mux) Addr() net.Addr { return m.addr }

// Endpoint returns the mux's endpoint, for its counts and its keys. Close the mux, and not that.
func (m *Mux) Endpoint() fabric.Endpoint { return m.ep }

// Close closes the listener and the connections, and the endpoint if it came
// from [Open]. It first waits for written bytes to arrive, and returns an error
// if they have not within the linger time. It then breaks the links to the peers
// concerned, so that they see an error too. It also reports lost bytes that no call
// on their connection has reported.
func (m *Mux) Close() error {
	m.mu.Lock()
	if m.closed {
		m.mu.Unlock()
		return opError("close", nil, m.addr, net.ErrClosed)
	}
	m.closed = true
	m.stopListening()
	m.giveUpAddress()
	for _, r := range m.remotes {
		for _, c := range r.conns {
			c.shut()
		}
	}
	m.mu.Unlock()
	detourClosed := m.closeDetour()
	m.mu.Lock()
	var err error
	if !m.linger(&m.closer, m.cfg.Linger, func() bool { return m.conns == 0 }) {
		err = opError("close", nil, m.addr, errLinger)
	} else if m.unreported > 0 {
		err = opError("close", nil, m.addr, m.lastCut)
	}
	stranded := m.busyPeers()
	m.collapse(net.ErrClosed)
	m.mu.Unlock()

	// These peers were not told, and would wait for ever on a link that lives.
	for _, peer := range stranded {
		_ = m.ep.Disconnect(peer) // fails only if the link is gone already
	}
	_ = m.ch.Close() // fails only if the endpoint was closed first
	if m.domain != nil {
		if failure := m.domain.Close(); err == nil && failure != nil && !errors.Is(failure, fabric.ErrPeerLost) {
			err = opError("close", nil, m.addr, failure)
		}
	}
	return cmp.Or(err, <-detourClosed)
}

func (m *Mux) busyPeers() (peers []fabric.Peer) {
	for peer, r := range m.remotes {
		if len(r.conns) > 0 {
			peers = append(peers, peer)
		}
	}
	return peers
}

// release drops one user. Only Listen and Dial drop the opener, so only their
// muxes close by themselves.
func (m *Mux) release() {
	m.mu.Lock()
	m.users--
	last := m.users == 0
	m.mu.Unlock()
	if last {
		_ = m.Close() // each connection's Close has reported on its own bytes
	}
}

// collapse fails everything, once the channel can no longer be used.
func (m *Mux) collapse(cause error) {
	if m.dead != nil {
		return
	}
	m.dead = cause
	m.stopListening()
	for _, r := range m.remotes {
		for _, c := range r.conns {
			c.fail(&lossError{syscall.ECONNABORTED, cause})
		}
	}
}
