package engine

import (
	"flag"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
)

var (
	simSeed  = flag.Int64("sim.seed", -1, "replay this seed alone, and print its trace")
	simSeeds = flag.Int("sim.seeds", 800, "the number of seeds to simulate")
	simFirst = flag.Int("sim.first", 0, "the first of those seeds")
)

// TestSimulation runs endpoints over a simNet. A seed picks the sizes, the kinds
// of fault, and every step; simmodel_test.go says what must hold.
func TestSimulation(t *testing.T) {
	if *simSeed >= 0 {
		s, failure := simulate(uint64(*simSeed), true)
		t.Log("\n" + s.trace.String())
		require.Empty(t, failure)
		return
	}
	failures, seen := 0, map[string]int{}
	for seed := *simFirst; seed < *simFirst+*simSeeds && failures < 20; seed++ {
		s, failure := simulate(uint64(seed), false)
		if failure != "" {
			failures++
			t.Errorf("-run 'TestSimulation$' -sim.seed %d: %s", seed, failure)
		}
		for what, n := range s.seen {
			seen[what] += n
		}
	}
	t.Log(seen)
	if *simSeeds >= 800 && failures == 0 { // a simulation in which nothing happens proves nothing
		for _, what := range []string{
			"send", "recv", "read", "write", "atomic", "remote write", "release", "ready", "peer lost", "truncated", "canceled",
			"refused access", "claim", "stranger", "restart", "slept", "crossed dials", "withheld credit", "direct", "fenced read",
			"CQ.Wait", "Counter.Wait", "Counter.Wait of a domain", "Request.Wait", "Request.Await", "Flush", "context ended",
			"yielded", "caller parked", "background parked", "caller stood by", "background stood by", "follower was called",
			"several asleep", "closed under waiters", "served with no call", "handler was preempted",
			"request", "request used again, for several posts", "detached post parked", "detached post withdrawn", "reported",
			"has data", "atomic read", "ordered atomic", "device atomic", "receive queue", "domain region", "errors taken",
			"gathered injects", "framed", "received as a frame",
			"unconfirmed", "undelivered", "discarded", "transmitted", "version 1", "held part", "stopped a transfer",
			"revoked an offer: true", "revoked an offer: false", "freed from a paused sender",
		} {
			require.Positive(t, seen[what], "no seed reached %q", what)
		}
	}
}

// These seeds reach what the first thousands do not. A change to the simulation gives them other runs.
func TestSimulationOfRareSeeds(t *testing.T) {
	for seed, what := range map[uint64]string{
		35816: "Close, while a write with data to a domain's region waits for room in the queue",
		36146: "Disconnect, while a send has batches left that would follow the goodbye",
	} {
		_, failure := simulate(seed, false)
		require.Empty(t, failure, what)
	}
}

func TestSimulationReplays(t *testing.T) {
	last := ""
	for seed := range uint64(25) {
		a, _ := simulate(seed, true)
		b, _ := simulate(seed, true)
		quiet, _ := simulate(seed, false)
		again := strings.Split(b.trace.String(), "\n")
		for i, line := range strings.Split(a.trace.String(), "\n") {
			require.Equal(t, line, again[i], "seed %d, line %d", seed, i+1)
		}
		require.Equal(t, a.events, quiet.events, "seed %d: tracing changed the run", seed)
		require.NotEqual(t, last, a.trace.String())
		last = a.trace.String()
	}
}

const (
	simSlots    = 3 // endpoints at one time
	simChannels = 3
)

type sim struct {
	*simNet
	trace    *strings.Builder
	nodes    []*simNode // by slot
	all      []*simNode // those that have ended too
	actions  [simSlots][]func(*simNode)
	largest  int
	sleepy   bool     // nodes arm after most polls, and stay asleep
	spiteful bool     // regions close while they are in use
	calm     bool     // no more random actions
	paused   *simNode // it does not run, and time passes quickly
	server   bool     // see beServer
	wild     bool     // most receives take any message

	requestOdds int            // one post in so many names a request, or none if 0
	passive     [simSlots]bool // the node has automatic progress, and makes no call until all is at rest
	model
}

// A simNode is one life of an endpoint.
type simNode struct {
	*simHost
	*sim
	slot     int
	who      *identity
	channels [simChannels]fabric.Channel
	counter  fabric.Counter
	counted  uint64
	spare    fabric.Counter // that nothing adds to
	rounds   []*simRound
	waits    []*simWait
	region   *simRegion // the open one
	handles  []fabric.Peer
	known    map[fabric.Peer]*identity
	inserts  map[fabric.Peer]int
	claims   []*simOp
	awaiting [simChannels]bool // an OpReady is due
	asleep   bool
	handling bool
	single   bool // it has promised that calls never overlap
	closing  bool
	closed   bool // the endpoint's Close has returned
	ended    bool
	killed   bool
	warned   int // the clock when it was last told of lost sends
}

func (n *simNode) live() bool { return !n.ended && !n.closing }

// mayCall reports whether the program may make a call now.
func (n *simNode) mayCall() bool {
	return n.live() && !n.passive[n.slot] && (!n.single || len(n.waits) == 0)
}

func (n *simNode) logf(format string, args ...any) { // any: as in fmt
	if n.trace != nil {
		fmt.Fprintf(n.trace, "%v node %d: %s\n", n.now, n.slot, fmt.Sprintf(format, args...))
	}
}

func simulate(seed uint64, trace bool) (s *sim, failure string) {
	s = &sim{simNet: newSimNet(seed)}
	if trace {
		s.trace = new(strings.Builder)
	}
	defer func() {
		if r := recover(); r != nil {
			if failure = fmt.Sprint(r); r != simFailure(failure) || trace {
				failure += "\n" + string(debug.Stack())
			}
		}
		for _, n := range s.all {
			n.abandon()
		}
	}()
	s.setUp()
	for range pick(s.simNet, 60, 300, 300, 900) {
		s.step()
	}
	s.finish()
	return s, ""
}

// setUp gives each seed a mix of its own: with every fault in every seed, there
// would always be an excuse for a lost message.
func (s *sim) setUp() {
	net := s.simNet
	s.traits = Traits{Coalesce: s.oneIn(2), Batch: pick(net, 0, 100, 5000)}
	s.traits.EagerLimit, s.traits.AwaitedLimit = pick(net, 0, 2000, 24000), pick(net, 0, 5000, 40000)
	s.pipe = pick(net, 13, 100, 1500, 1<<16, 1<<16)
	s.largest = min(200*s.pipe, pick(net, 300, 6000, 6000, 40000))
	s.direct, s.decoy, s.jitter = s.oneIn(2), s.oneIn(8), s.oneIn(3)
	s.framer, s.threads, s.traits.DeviceAtomics = s.oneIn(2), pick(net, 1, 4), s.direct
	s.sleepy, s.spiteful, s.requestOdds = s.oneIn(3), s.oneIn(3), pick(net, 0, 2, 6)
	s.passive[simSlots-1], s.wild = s.oneIn(2), s.oneIn(3)
	if s.oneIn(6) {
		s.beServer()
		return
	}
	for _, a := range []struct {
		act         func(*simNode)
		weight, odd int
	}{
		{(*simNode).send, 12, 1}, {(*simNode).recv, 10, 1}, {(*simNode).insert, 1, 1}, {(*simNode).openChannel, 1, 1},
		{(*simNode).send, 20, 4}, {(*simNode).peek, 3, 2}, {(*simNode).cancel, 4, 2}, {(*simNode).arm, 6, 2},
		{(*simNode).access, 12, 2}, {(*simNode).closeRegion, 1, 2}, {(*simNode).closeChannel, 1, 4},
		{(*simNode).disconnect, 2, 4}, {(*simNode).remove, 1, 5}, {(*simNode).cutLink, 1, 4},
		{(*simNode).leave, 1, 4}, {(*simNode).die, 1, 6}, {(*simNode).skipTime, 1, 5},
		{(*simNode).flap, 6, 4}, {(*simNode).burst, 1, 3}, {(*simNode).atomics, 2, 4}, {(*simNode).useRound, 4, 1},
		{(*simNode).waitForCQ, 3, 2}, {(*simNode).waitForCounter, 2, 2}, {(*simNode).flush, 2, 2}, {(*simNode).endContext, 1, 2},
		{(*simNode).keepBusy, 1, 3}, {(*simNode).addToCounter, 1, 3}, {(*simNode).takeErrors, 1, 3},
		{(*simNode).pause, 2, 2}, {(*simNode).discard, 1, 6},
	} {
		if !s.oneIn(a.odd) {
			continue
		}
		// A fault that is common, and that one side alone commits, leaves the fewest excuses.
		acts := slices.Repeat([]func(*simNode){a.act}, a.weight*pick(net, 1, 1, 3))
		for slot := range pick(net, simSlots, simSlots/min(a.odd, simSlots)) {
			s.actions[slot] = append(s.actions[slot], acts...)
		}
	}
	s.nodes = make([]*simNode, pick(net, 2, 2, simSlots))
	for slot := range s.nodes {
		s.start(slot)
	}
	for _, n := range s.nodes {
		for _, other := range s.nodes {
			if !s.oneIn(4) && (other != n || s.oneIn(3)) {
				n.insertName(other.who)
			}
		}
	}
}

func (s *sim) start(slot int) {
	net, old := s.simNet, s.nodes[slot]
	var (
		dc fabric.DomainConfig
		qc fabric.CQConfig
		ec fabric.EndpointConfig
	)
	style := s.rng.IntN(3) // default sizes, the least, or a mix
	for _, size := range []*int{&dc.UnexpectedBytes, &ec.EagerLimit, &ec.Window} {
		*size = [...]int{0, 1, pick(net, 0, 1, 3000, 12000)}[style]
	}
	for _, size := range []*int{&qc.Size, &ec.SendQueue, &ec.RecvQueue, &ec.Depth, &ec.Announcements} {
		*size = [...]int{0, 1, pick(net, 0, 0, 1, 2, 5)}[style]
	}
	qc.SingleGoroutine, ec.ReportLoss = s.oneIn(2), s.oneIn(2)
	qc.ManualProgress, qc.Spin = !s.passive[slot] && !s.oneIn(3), pick(net, -1, -1, 5*time.Microsecond, 30*time.Microsecond)
	who := &identity{slot: slot, wellKnown: s.oneIn(3), key: pick(net, "", "key")}
	if old != nil && old.who.wellKnown {
		who = old.who
	}
	if who.wellKnown {
		ec.Listen, ec.Key = fmt.Sprintf("192.0.2.%d:7", slot+1), who.key
	}
	if s.trace != nil {
		noTime := func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey {
				return slog.Int("node", slot)
			}
			return a
		}
		dc.Logger = slog.New(slog.NewTextHandler(s.trace, &slog.HandlerOptions{Level: slog.LevelDebug, ReplaceAttr: noTime}))
	}
	n := &simNode{
		simHost: s.host(dc, ec, slices.Repeat([]fabric.CQConfig{qc}, pick(net, 1, 1, 2))...),
		sim:     s, slot: slot, who: who, single: qc.SingleGoroutine && qc.ManualProgress,
		known: map[fabric.Peer]*identity{}, inserts: map[fabric.Peer]int{},
	}
	n.logf("start %+v %+v, unexpected %d; pipe %d, direct %v, %+v", ec, qc, dc.UnexpectedBytes, s.pipe, s.direct, s.traits)
	if s.oneIn(8) {
		n.ep.identity.Newest = handshake.Version1
		s.seen["version 1"]++
	}
	n.counter, n.spare = n.openCounter(s.oneIn(3)), n.openCounter(false)
	n.ep.errorLimit = pick(net, n.ep.errorLimit, 1, 3) // the real one is beyond any run
	who.name, n.channels[0] = n.ep.Name(), n.ep
	s.nodes[slot], s.all = n, append(s.all, n)
	n.register()
}

func (s *sim) step() {
	s.now += time.Duration(s.rng.IntN(30)) * time.Microsecond
	n := pick(s.simNet, s.nodes...)
	k := s.rng.IntN(100)
	switch {
	case n == s.paused:
		return
	case n.ended:
		if k < 20 {
			s.seen["restart"]++
			s.start(n.slot)
		}
	case k < 25 && n.mayCall():
		pick(s.simNet, s.actions[n.slot]...)(n)
	case k < 25 && n.single:
		n.endContext()
	case k < 55 && n.driven() && !s.oneIn(4):
		n.scheduler.turn()
	case k < 55 && n.mayCall():
		n.poll(s.rng.IntN(5))
		if s.spiteful && n.region.pinned() && s.oneIn(2) {
			n.closeRegion()
		}
		if s.sleepy && !n.asleep && !s.oneIn(4) {
			n.arm()
		}
	case k < 60:
		s.round(false)
	case len(s.wires) > 0:
		pick(s.simNet, s.wires...).step(false)
	}
	if !n.ended {
		n.auditSleep()
	}
	if k < 55 {
		n.audit()
	}
}

// round gives every link and every node a turn, and reports whether any used it.
func (s *sim) round(hurry bool) bool {
	before := s.events
	for i := 0; i < len(s.wires); i++ {
		s.wires[i].step(hurry)
	}
	for _, n := range s.nodes {
		if n.ended || n == s.paused {
			continue
		}
		n.scheduler.turn()
		if n.auditSleep(); !n.mayCall() {
			continue
		}
		// Where a goroutine is to make progress, it gets no help.
		if !n.driven() || n.hasCompletions() {
			n.poll(8)
		} else if s.calm {
			n.collectRounds()
		}
	}
	return s.events != before || slices.ContainsFunc(s.nodes, func(n *simNode) bool { return !n.ended && !n.driven() && n.hasOwnWork() })
}

// poll makes progress, and reads at most room completions from each queue.
func (n *simNode) poll(room int) {
	switch {
	case n.undisturbed() && n.ep.loop.Manual():
		if n.sleepy && !n.calm && !n.oneIn(8) {
			return
		}
		n.seen["slept"]++
		n.probe("its descriptor")
	case n.dormant():
		n.probe("its goroutines")
	}
	n.asleep = false
	n.read(room)
	if n.calm || n.oneIn(4) {
		n.collectRounds()
	}
}

func (n *simNode) read(room int) (total int) {
	for _, c := range n.cqs {
		var into [8]fabric.Completion
		k, err := c.Read(into[:room])
		check(err)
		n.took(c, into[:k])
		total += k
	}
	return total
}

// took judges the completions from one of the node's queues.
func (n *simNode) took(from *cq, done []fabric.Completion) {
	for _, c := range done {
		if len(n.cqs) > 1 && c.Op != fabric.OpReady {
			incoming := c.Op == fabric.OpRecv || c.Op == fabric.OpRelease || c.Op == fabric.OpRemoteWrite
			must(incoming == (from != n.cq), "node %d: a completion in the wrong queue: %+v", n.slot, c)
			n.seen["receive queue"]++
		}
		n.completed(0, c)
	}
}

func (n *simNode) arm() {
	n.asleep = true
	for _, c := range n.cqs {
		armed, err := c.Arm()
		check(err)
		n.asleep = n.asleep && armed
	}
	n.logf("arm: %v", n.asleep)
}

func (n *simNode) leave() {
	if n.oneIn(3) {
		n.beginClose()
	}
}

func (n *simNode) die() {
	if !n.oneIn(3) {
		return
	}
	n.logf("killed")
	for slot := range n.nodes {
		n.disturb(slot, n.slot)
		n.disturb(n.slot, slot)
		n.forsaken[slot][n.slot] = true
	}
	n.ended, n.killed = true, true
	n.kill()
}

func (n *simNode) cutLink() {
	if len(n.port.wires) == 0 {
		return
	}
	w := pick(n.simNet, n.port.wires...)
	for _, other := range n.all {
		if w.peer != nil && other.port == w.peer.port || other.port.addr == w.target || w.target == "nowhere" {
			n.logf("link to node %d is cut", other.slot)
			n.disturb(n.slot, other.slot)
			n.disturb(other.slot, n.slot)
		}
	}
	w.cut()
}

// skipTime is a spell in which no process runs, so that timeouts strike.
func (n *simNode) skipTime() {
	n.now += pick(n.simNet, 300*time.Millisecond, 2*time.Second, 11*time.Second, 40*time.Second)
	n.logf("time has passed")
	for from, other := range n.nodes {
		other.ep.loop.PollFullyNext()
		for to := range n.nodes {
			n.disturb(from, to)
		}
	}
}
