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
		{both, at(true, tcpA, loopback, shm), []string{"shm s", "tcp lo"}, best},
		{both, at(true, shm), []string{"shm s"}, best},
		{both, at(true, tcpA), []string{"tcp a"}, "shm: the peer does not offer it"},
		{both, at(false, shm, loopback, tcpB, tcpA), []string{"tcp b", "tcp a"}, "shm: the peer is on another host, or in another network namespace"},
		{[]Transport{{Name: "shm", Err: errors.New("no room")}, {Name: "tcp"}}, at(true, shm, tcpA), []string{"tcp a"}, "shm: unavailable here: no room"},
		{both, Peer{WellKnown: []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:7")}}, []string{"shm 192.0.2.1:7", "tcp 192.0.2.1:7"}, best},
	} {
		p := NewPlan(c.transports, c.peer, timeout)
		require.Equal(t, c.routes, order(p))
		require.Equal(t, c.why, p.Explain())
		r, _ := p.Current()
		require.Equal(t, c.peer.WellKnown != nil, r.WellKnown)
	}
}

func TestNoRoute(t *testing.T) {
	p := NewPlan(both, at(false, shm), timeout)
	_, ok := p.Current()
	require.False(t, ok)
	require.EqualError(t, p.Err(), "no transport reaches it: shm: the peer is on another host, or in another network namespace; tcp: the peer does not offer it")
}

func TestFailuresAreAllReported(t *testing.T) {
	first, second := errors.New("first"), errors.New("second")
	p := NewPlan(both, at(true, shm, tcpA), timeout)
	p.Failed(0, first)
	require.Equal(t, "shm s: first", p.Explain())
	p.Failed(0, second)
	require.EqualError(t, p.Err(), "shm s: first; tcp a: second")
	require.ErrorIs(t, p.Err(), first)
	require.ErrorIs(t, p.Err(), second)
}

func TestSilentRoutesTakeTurns(t *testing.T) {
	p := NewPlan(both[1:], at(false, tcpA, tcpB), timeout)
	var turns []string
	var now time.Duration
	for r, ok := p.Current(); ok; r, ok = p.Current() {
		limit := p.Start(now)
		turns = append(turns, fmt.Sprint(r.Addr, " ", limit))
		now += limit
		require.Zero(t, p.NoConnection(now, "link"))
		if len(turns) == 1 {
			require.Equal(t, "tcp a: no answer", p.Explain())
		}
	}
	require.Equal(t, []string{"a 1s", "b 1s", "a 2s", "b 2s", "a 2s", "b 250ms", "a 250ms"}, turns)
	require.ErrorContains(t, p.Err(), "no answer within the connect timeout of 8s (link)")
}

func TestTimeWithoutPollingIsNotCounted(t *testing.T) {
	p := NewPlan(both, at(false, tcpA), timeout)
	require.Equal(t, timeout, p.Start(0))
	now := 2 * timeout
	for range maxTimerRestarts {
		require.Equal(t, timeout, p.NoConnection(now, "link"))
		now += 2 * timeout
	}
	require.Zero(t, p.NoConnection(now, "link"))
	require.Zero(t, p.NoConnection(now+p.Start(now), "link"), "the last try")
	require.ErrorIs(t, p.Err(), syscall.ETIMEDOUT)
}

func TestMissingHandshakeKeepsToTransport(t *testing.T) {
	p := NewPlan([]Transport{{Name: "tcp"}, {Name: "shm"}}, at(true, tcpA, tcpB, shm), timeout)
	for _, want := range []time.Duration{time.Second, time.Second, 2 * time.Second} {
		limit, limited := p.Connected()
		require.True(t, limited)
		require.Equal(t, want, limit)
		p.NoHandshake()
	}
	require.Equal(t, []string{"tcp b", "tcp a", "shm s"}, order(p))
	p.Failed(0, errors.New("refused"))
	_, limited := p.Connected()
	require.False(t, limited, "the last address of a transport may be a peer that is stopped")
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
		var now time.Duration
		for r, ok := p.Current(); ok; r, ok = p.Current() {
			tried[r.Addr] = true
			limit := p.Start(now)
			require.Positive(t, limit)
			if rapid.Bool().Draw(t, "refused") {
				p.Failed(0, syscall.ECONNREFUSED)
				continue
			}
			now += limit
			require.Zero(t, p.NoConnection(now, "link"))
			require.LessOrEqual(t, now, 3*timeout)
		}
		require.Len(t, tried, len(peer.Addresses))
		require.Len(t, p.failures, len(peer.Addresses))
	})
}
