package engine

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/container"
	"github.com/weft-fabric/weft/util/engine/internal/credit"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/memory"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// An endpoint is guarded by its loop's lock.
type endpoint struct {
	channel // number 0, whose completions go to the CQs
	laterEndpointMethods

	// Operations.
	peers      []*peer // by slot
	seq        uint64  // orders posts
	pending    int     // sends and remote accesses that have not ended
	spareOps   spareOps
	ids        container.Table[operation] // those that peers can name
	errorLimit int                        // see tooManyErrors
	stats      fabric.Stats               // but for what is counted in the peers
	departed   fabric.Traffic
	flushes    []*flush
	reports    map[fabric.Peer]report
	standIns   container.List[operation]
	barriers   []*barrier

	// Channels, and the messages that wait in them.
	spaces       map[uint16]*space
	open         container.List[channel]
	budget       credit.Budget
	claimed      map[fabric.Ticket]*message
	lastTicket   fabric.Ticket
	hidden       int // messages: see putback.go
	putBackBytes int // in the copies of those that were put back

	// Memory.
	scope   memory.Scope
	regions container.List[region]
	local   localRegions
	served  container.List[operation] // peers' accesses

	// Transports.
	datagrams *datagrams // nil if it is reliable
	media     []medium   // as in the domain, but with this endpoint's failures
	hosts     []*Host    // by medium; nil if it is unavailable
	self      *Host
	registrar *Host
	registers Registrar // its port
	outside   outside
	name      atomic.Pointer[fabric.Name] // read without the lock
	answersAt []fabric.Address            // if it is well-known
	securing  *securing                   // nil until a connection needs TLS
	identity  handshake.Identity
	setup     endpointSetup
	deaf      bool                 // it has stopped listening
	conns     container.List[Conn] // all that are open

	cfg          fabric.EndpointConfig
	defaultEager bool // so each transport may have its own limit
	dom          *domain
	cqs          [2]*cq // for sends and for receives
	av           *addressVector
	log          *slog.Logger
	logs         boundedLogs

	closing, ended bool // Close has begun; it has done all but run the last handlers
	closure        closure
	registering    sync.RWMutex // held for writing to close the ports
	portsClosed    bool         // guarded by registering

	searchSteps   int  // operations and messages that were indexed, so that tests can bound that
	madeMessages  bool // see firstMessages
	spareMessages container.Pool[message]
	spareFlushes  container.Pool[flush]
	spareInjects  [][]inject
	lone          loneFrame
	triggers      triggers
}

// laterEndpointMethods keeps the fallback methods deeper than those of channel.
type laterEndpointMethods struct{ fabric.UnsupportedEndpoint }

func (d *domain) OpenEndpoint(cfg fabric.EndpointConfig) (fabric.Endpoint, error) {
	ep, listen, err := d.newEndpoint(cfg)
	if err == nil && cfg.Datagram {
		err = ep.useDatagrams()
	}
	if err == nil {
		err = ep.start(listen)
	}
	if err != nil {
		return nil, failure("open endpoint", err)
	}
	return ep, nil
}

// newEndpoint checks the settings, and looks up the address to listen on.
func (d *domain) newEndpoint(cfg fabric.EndpointConfig) (ep *endpoint, listen netip.AddrPort, err error) {
	cfg.Listen = strings.TrimSpace(cfg.Listen)
	inheritEagerLimit(&cfg, d.cfg.EagerLimit)
	defaultEager := cfg.EagerLimit == 0
	if err := completeEndpoint(&cfg); err != nil {
		return nil, listen, err
	}
	sendCQ, _ := cfg.CQ.(*cq)
	recvCQ, _ := cfg.RecvCQ.(*cq)
	av, _ := cfg.Addresses.(*addressVector)
	switch {
	case sendCQ == nil || sendCQ.dom != d:
		return nil, listen, invalid("CQ must be a completion queue of this domain")
	case av == nil || av.dom != d:
		return nil, listen, invalid("Addresses must be an address vector of this domain")
	case cfg.RecvCQ == nil:
		recvCQ = sendCQ
	case recvCQ == nil || recvCQ.dom != d:
		return nil, listen, invalid("RecvCQ must be a completion queue of this domain, or nil")
	}
	if cfg.Listen != "" {
		addrs, err := d.resolver().Resolve(context.Background(), cfg.Listen)
		if err != nil {
			return nil, listen, fmt.Errorf("listen: %w", err)
		}
		listen = addrs[0]
	}
	outside, err := d.lookUpOutside(cfg)
	if err != nil {
		return nil, listen, err
	}
	return &endpoint{
		outside: outside,
		cfg:     cfg, defaultEager: defaultEager, dom: d, cqs: [2]*cq{sendCQ, recvCQ}, av: av, log: d.cfg.Logger, media: slices.Clone(d.media),
		spaces: map[uint16]*space{}, claimed: map[fabric.Ticket]*message{},
		budget: credit.NewBudget(credit.Amounts{cfg.Window, cfg.Depth}, credit.Amounts{d.cfg.UnexpectedBytes, cfg.Announcements}),
	}, listen, nil
}

// start opens the ports, and binds the endpoint to its queues and its vector.
func (ep *endpoint) start(listen netip.AddrPort) (err error) {
	d := ep.dom
	var unused *progress.Loop
	defer func() { unused.Join() }()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed || !slices.Contains(d.queues, ep.cqs[0]) || !slices.Contains(d.queues, ep.cqs[1]) || ep.av.closed {
		return fmt.Errorf("its domain, queue or address vector is %w", fabric.ErrClosed)
	}
	if unused, err = d.shareLoop(ep.cqs[0], ep.cqs[1]); err != nil {
		return err
	}

	sendCQ := ep.cqs[0].lock()
	defer sendCQ.loop.Unlock()
	ep.channel = channel{
		loop: sendCQ.loop, ep: ep, space: ep.spaceFor(0), reportLoss: ep.cfg.ReportLoss,
		sendCQ: sendCQ, recvCQ: ep.cqs[1].state.Load(), recvLimit: ep.cfg.RecvQueue,
	}
	ep.addChannel(&ep.channel)
	ep.triggers.ep = ep
	ep.openLogs()
	d.lastScope++
	ep.scope, ep.errorLimit = d.lastScope, max(sendCQ.size, leastUnhandled)
	ep.identity.Realm, ep.identity.Newest = ep.av.realm, handshake.Newest
	d.world.random(ep.identity.Instance[:])
	if err := ep.openPorts(listen); err != nil {
		_ = ep.closePorts() // the first error says more
		return err
	}
	if ep.datagrams != nil {
		ep.datagrams.named()
	}

	for _, c := range ep.cqs {
		c.users++
	}
	d.endpoints = append(d.endpoints, ep)
	ep.recvCQ.spaces = append(ep.recvCQ.spaces, ep.space)
	ep.av.bind(ep)
	ep.loop.WakePoller()
	ep.log.Debug("endpoint open", "name", ep.Name().String())
	return nil
}

// overloaded reports whether so much is left unread that no more peers can be admitted.
func (ep *endpoint) overloaded() bool {
	const unreadLosses = 1 << 20
	return ep.budget.Overdrawn() || ep.reportLoss && ep.sendCQ.done.Len()-ep.sendCQ.size > unreadLosses
}

func (ep *endpoint) Name() fabric.Name { return *ep.name.Load() }

func (ep *endpoint) Progress() error {
	ep.loop.Lock()
	if ep.closing {
		ep.loop.Unlock()
		return failure("progress", fabric.ErrClosed)
	}
	if ep.datagrams != nil { // what is left in a socket may be pushed out
		ep.loop.PollFullyNext()
	}
	ep.loop.Poll()
	ep.loop.Unlock()
	return nil
}

func (ep *endpoint) Stats() fabric.Stats {
	ep.loop.Lock()
	defer ep.loop.Unlock()
	s, stored := ep.stats, ep.budget.Stored()
	s.QueuedBytes, s.Announcements = stored[credit.Bytes]+ep.putBackBytes, stored[credit.Slots]
	if ep.datagrams != nil {
		s.QueuedBytes = ep.datagrams.storedBytes
	}
	ep.sumTraffic(&s)
	s.Transport = map[string]uint64{}
	maps.Copy(s.Transport, ep.stats.Transport)
	if !ep.ended {
		ep.report(s.Transport)
	}
	return s
}
