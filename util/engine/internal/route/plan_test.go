package route

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/seeded"
)

const timeout = 8 * time.Second // so that the first patience is a second

var (
	both     = []Transport{{Name: "shm"}, {Name: "tcp"}}
	shm      = fabric.Address{Transport: "shm", Addr: "s", Local: true}
	loopback = fabric.Address{Transport: "tcp", Addr: "lo", Local: true}
	tcpA     = fabric.Address{Transport: "tcp", Addr: "a"}
	tcpB     = fabric.Address{Transport: "tcp", Addr: "b"}
)

func at(sameHost bool, addresses ...fabric.Address) Peer {
	return Peer{Addresses: addresses, SameHost: sameHost}
}

func order(p *Plan) (routes []string) {
	for _, r := range p.routes {
		routes = append(routes, p.describe(r))
	}
	return routes
}

func TestChoiceOfRoutes(t *testing.T) {
	const best = "it is the best transport that both sides have"
	for _, c := range []struct {
		transports []Transport
		peer       Peer
		routes     []string
		why        string
	}{
		{both, at(true, tcpA, loopback, shm), []string{"shm s", "tcp lo", "tcp a"}, best},
		{both, at(true, shm), []string{"shm s"}, best},
		{both, at(true, tcpA), []string{"tcp a"}, "shm: the peer does not offer it"},
		{both, at(false, shm, loopback, tcpB, tcpA), []string{"tcp b", "tcp a"}, "shm: the peer is on another host, or in another network namespace"},
		{[]Transport{{Name: "shm", Err: errors.New("no room")}, {Name: "tcp"}}, at(true, shm, tcpA), []string{"tcp a"}, "shm: unavailable here: no room"},
		{both, Peer{WellKnown: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:7")}}, []string{"shm 192.0.2.1:7", "tcp 192.0.2.1:7"}, best},
	} {
		p := NewPlan(c.transports, c.peer, timeout)
		require.Equal(t, c.routes, order(p))
		r, _ := p.Next(0)
		why, _ := p.Explain(r)
		require.Equal(t, c.why, why)
		require.Equal(t, c.peer.WellKnown != nil, r.WellKnown)
	}
}

func TestNoRoute(t *testing.T) {
	p := NewPlan(both, at(false, shm), timeout)
	require.EqualError(t, p.Err(), "no transport reaches it: shm: the peer is on another host, or in another network namespace; tcp: the peer does not offer it")
}

// A race plays a plan against what each attempt meets when it starts: nil connects and
// proves the peer, errMute only connects, and errNoAnswer is silence.
type race struct {
	starts []string // each address, and when it was dialed
	winner *Route
	took   time.Duration
}

var errMute = errors.New("mute")

func run(p *Plan, meets func(addr string, now time.Duration) error) (result race) {
	silentUntil := map[*Route]time.Duration{}
	for now := time.Duration(0); p.Err() == nil; result.took = now {
		r, wait := p.Next(now)
		if r == nil {
			next := never
			if wait > 0 {
				next = now + wait
			}
			for _, end := range silentUntil {
				next = min(next, end)
			}
			if now = next; now == never {
				return result
			}
			for r, end := range silentUntil {
				if end == now {
					delete(silentUntil, r)
					p.NoConnection(r, now, "link")
				}
			}
			continue
		}
		result.starts = append(result.starts, fmt.Sprint(r.Addr, " ", now))
		switch err := meets(r.Addr, now); {
		case err == nil:
			p.Connected(r, now)
			p.Proved(r)
			result.winner = r
			return result
		case errors.Is(err, errMute):
			p.Connected(r, now)
		case errors.Is(err, errNoAnswer):
			silentUntil[r] = now + r.Limit
		default:
			p.Failed(r, now, fmt.Errorf("connect: %w", err))
		}
	}
	return result
}

type outcomes map[string]error

func (o outcomes) meets(addr string, _ time.Duration) error { return o[addr] }

func TestFailuresAreAllReported(t *testing.T) {
	first, second := errors.New("first"), errors.New("second")
	p := NewPlan(both, at(true, shm, tcpA), timeout)
	run(p, outcomes{"s": first, "a": second}.meets)
	require.EqualError(t, p.Err(), "shm s: connect: first; tcp a: connect: second")
	require.ErrorIs(t, p.Err(), first)
	require.ErrorIs(t, p.Err(), second)
}

func TestWhenRoutesStart(t *testing.T) {
	for _, c := range []struct {
		met      outcomes
		starts   []string
		fallback bool
	}{
		{outcomes{}, []string{"s 0s"}, false},
		{outcomes{"s": ErrOutOfReach}, []string{"s 0s", "lo 0s"}, false},
		{outcomes{"s": syscall.ECONNREFUSED, "lo": syscall.ECONNREFUSED}, []string{"s 0s", "lo 0s", "a 0s"}, true},
		{outcomes{"s": errNoAnswer, "lo": errNoAnswer, "a": errNoAnswer}, []string{"s 0s", "lo 1s", "a 1.25s", "b 1.5s"}, true},
		{outcomes{"s": ErrOutOfReach, "lo": errMute}, []string{"s 0s", "lo 0s", "a 1s"}, false},
	} {
		p := NewPlan(both, at(true, shm, loopback, tcpA, tcpB), timeout)
		got := run(p, c.met.meets)
		require.Equal(t, c.starts, got.starts)
		_, fallback := p.Explain(got.winner)
		require.Equal(t, c.fallback, fallback, c.met)
	}
}

func TestStoppedPeerKeepsItsTransport(t *testing.T) {
	p := NewPlan(both, at(true, shm, tcpA), timeout)
	require.Equal(t, []string{"s 0s"}, run(p, outcomes{"s": errMute}.meets).starts)
	require.NoError(t, p.Err())
}

func TestUnavailableTransportIsAFallback(t *testing.T) {
	for err, want := range map[error]bool{errors.New("no room"): true, ErrLeftOut: false} {
		p := NewPlan([]Transport{{Name: "shm", Err: err}, {Name: "tcp"}}, at(true, shm, tcpA), timeout)
		_, fallback := p.Explain(run(p, outcomes{}.meets).winner)
		require.Equal(t, want, fallback, err)
	}
}

func TestSilentRoutesEndTogether(t *testing.T) {
	p := NewPlan(both[1:], at(false, tcpA, tcpB), timeout)
	got := run(p, until(time.Hour, errNoAnswer))
	require.Equal(t, []string{"a 0s", "b 250ms", "a 8s", "b 8s"}, got.starts)
	require.ErrorContains(t, p.Err(), "no answer within the connect timeout of 8s (link)")
}

func TestLosersComeBackIfTheWinnerFails(t *testing.T) {
	p := NewPlan(both[1:], at(false, tcpA, tcpB), timeout)
	b := run(p, outcomes{"a": errNoAnswer}.meets).winner
	why, _ := p.Explain(b)
	require.Equal(t, "tcp a: no answer", why)
	p.Again(b, 2*time.Second)
	r, wait := p.Next(time.Second)
	require.Nil(t, r)
	require.Equal(t, time.Second, wait)
	r, _ = p.Next(2 * time.Second)
	require.Same(t, b, r)
	p.Failed(b, 2*time.Second, fabric.ErrNotAdmitted)
	r, _ = p.Next(2 * time.Second)
	require.Equal(t, "a", r.Addr)
}

func TestWhatWorkedIsRemembered(t *testing.T) {
	transports, host := []Transport{{Name: "verbs"}, {Name: "tcp"}}, Host{ID: [8]byte{1}}
	var m Memory
	dial := func(port string, now time.Duration) []string {
		peer := at(false, fabric.Address{Transport: "verbs", Addr: "v"},
			fabric.Address{Transport: "tcp", Addr: "192.0.2.1:1"}, fabric.Address{Transport: "tcp", Addr: "192.0.2.2:" + port})
		peer.Hint = m.Recall(host, now)
		p := NewPlan(transports, peer, timeout)
		got := run(p, outcomes{"v": errNoAnswer, "192.0.2.1:1": errNoAnswer}.meets)
		m.Remember(host, p.Hint(got.winner), now)
		return got.starts
	}
	afresh := []string{"v 0s", "192.0.2.1:1 1s", "192.0.2.2:1 1.25s"}
	require.Equal(t, afresh, dial("1", 0))
	require.Equal(t, []string{"v 0s", "192.0.2.2:2 250ms"}, dial("2", remembered-1))
	require.Equal(t, afresh, dial("1", remembered))

	for i := range 2 * maxHosts {
		m.Remember(Host{ID: [8]byte{byte(i), byte(i >> 8)}}, Hint{transport: 1}, 0)
		require.LessOrEqual(t, len(m.hints), maxHosts)
	}
}

func TestNewAddressJoinsAtOnce(t *testing.T) {
	old, moved := netip.MustParseAddrPort("192.0.2.1:7"), netip.MustParseAddrPort("192.0.2.2:7")
	p := NewPlan(both[1:], Peer{WellKnown: []netip.AddrPort{old}}, timeout)
	p.Next(0)
	p.Add([]netip.AddrPort{old, moved})
	r, _ := p.Next(0)
	require.Equal(t, moved.String(), r.Addr)
	require.Len(t, p.routes, 2)
}

func TestTimeWithoutPollingIsNotCounted(t *testing.T) {
	p := NewPlan(both, at(false, tcpA), timeout)
	r, _ := p.Next(0)
	require.Equal(t, timeout, r.Limit)
	now := 2 * timeout
	for range maxTimerRestarts {
		require.Equal(t, timeout, p.NoConnection(r, now, "link"))
		now += 2 * timeout
	}
	require.Zero(t, p.NoConnection(r, now, "link"))
	r, _ = p.Next(now)
	require.Zero(t, p.NoConnection(r, now+r.Limit, "link"), "the last try")
	require.ErrorIs(t, p.Err(), syscall.ETIMEDOUT)

	p = NewPlan(both, at(true, shm, tcpA), timeout)
	p.Next(0)
	for _, now := range []time.Duration{0, timeout / 2} {
		r, wait := p.Next(now)
		require.Nil(t, r, "the better transport has had no chance")
		require.Equal(t, time.Second, wait)
	}
}

// However routes fail or stay silent, each is tried, each is reported once, and
// the plan ends near its timeout.
func TestEveryRouteGetsItsTry(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var peer Peer
		for i := range rapid.IntRange(1, 32).Draw(t, "routes") {
			peer.Addresses = append(peer.Addresses, fabric.Address{Transport: rapid.SampledFrom(both).Draw(t, "transport").Name, Addr: fmt.Sprint(i)})
		}
		p, tried := NewPlan(both, peer, timeout), map[string]bool{}
		got := run(p, func(addr string, _ time.Duration) error {
			tried[addr] = true
			return rapid.SampledFrom([]error{syscall.ECONNREFUSED, syscall.ENETUNREACH, errNoAnswer}).Draw(t, "outcome")
		})
		require.LessOrEqual(t, got.took, 2*timeout)
		require.Len(t, tried, len(peer.Addresses))
		require.Len(t, p.failures, len(peer.Addresses))
	})
}
