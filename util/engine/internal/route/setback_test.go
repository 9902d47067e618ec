package route

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

const outage = 30 * time.Second

var patient = []Transport{{Name: "shm", Outage: outage}, {Name: "tcp", Outage: outage}}

// play returns the address that won a race, if any, and the time.
func play(p *Plan, meets func(addr string, now time.Duration) error) (addr string, took time.Duration) {
	got := run(p, meets)
	if got.winner == nil {
		return "", got.took
	}
	return got.winner.Addr, got.took
}

func until(end time.Duration, err error) func(string, time.Duration) error {
	return func(_ string, now time.Duration) error {
		if now < end {
			return err
		}
		return nil
	}
}

func TestOutageAtFirstContact(t *testing.T) {
	for _, err := range []error{errNoAnswer, syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.ENETDOWN, syscall.ETIMEDOUT} {
		for _, peer := range []Peer{at(false, tcpA), at(false, tcpA, tcpB)} {
			addr, _ := play(NewPlan(patient, peer, timeout), until(outage-1, err))
			require.NotEmpty(t, addr, err)

			p := NewPlan(patient, peer, timeout)
			_, took := play(p, until(time.Hour, err))
			require.LessOrEqual(t, took, outage+afterOutage*time.Duration(len(peer.Addresses)), err)
			require.ErrorContains(t, p.Err(), "peer timeout of 30s")

			p = NewPlan(both, peer, timeout)
			_, took = play(p, until(time.Hour, err))
			require.InDelta(t, timeout, took, float64(timeout/8), err)
			require.ErrorContains(t, p.Err(), "connect timeout of 8s")
		}
	}
}

func TestUnreachableRouteDelaysNoOther(t *testing.T) {
	for want, second := range map[string]error{"b": nil, "": syscall.ECONNREFUSED} {
		addr, took := play(NewPlan(patient, at(false, tcpA, tcpB), timeout), func(addr string, _ time.Duration) error {
			return map[string]error{"a": syscall.ENETUNREACH, "b": second}[addr]
		})
		require.Equal(t, want, addr)
		require.LessOrEqual(t, took, firstPause)
	}
}

// Both hosts have a bridge with one address, so a refusal there says nothing of the peer.
func TestRefusalByThisHostRulesNoOutageOut(t *testing.T) {
	tcp := Transport{Name: "tcp", Outage: outage, Own: []fabric.Address{{Addr: "172.17.0.1:1"}}}
	peer := at(false, fabric.Address{Transport: "tcp", Addr: "172.17.0.1:2"}, tcpA)
	addr, _ := play(NewPlan([]Transport{tcp}, peer, timeout), func(addr string, now time.Duration) error {
		if addr != "a" {
			return syscall.ECONNREFUSED
		}
		return until(outage/2, syscall.EHOSTUNREACH)(addr, now)
	})
	require.Equal(t, "a", addr)
}

func TestBacklogIsAwaitedForEver(t *testing.T) {
	addr, took := play(NewPlan(both, at(true, shm, tcpA), timeout), until(time.Hour, ErrBacklog))
	require.Equal(t, "s", addr)
	require.LessOrEqual(t, took, time.Hour+longestPause)
}

func TestSilenceAfterABacklogIsExcused(t *testing.T) {
	for silences, want := range map[int]string{backlogExcuses + 1: "a", backlogExcuses + 2: ""} {
		met := append([]error{ErrBacklog}, slices.Repeat([]error{errNoAnswer}, silences)...)
		addr, _ := play(NewPlan(both, at(true, tcpA), timeout), func(string, time.Duration) (err error) {
			if len(met) > 0 {
				err, met = met[0], met[1:]
			}
			return err
		})
		require.Equal(t, want, addr)
	}
}

func TestShortageOfDescriptors(t *testing.T) {
	addr, _ := play(NewPlan(patient, at(true, shm, tcpA), timeout), until(timeout/2, syscall.EMFILE))
	require.Equal(t, "s", addr)

	p := NewPlan(patient, at(true, shm, tcpA), timeout)
	_, took := play(p, until(time.Hour, syscall.EMFILE))
	require.InDelta(t, timeout, took, float64(longestPause))
	require.ErrorIs(t, p.Err(), syscall.EMFILE)
	require.ErrorContains(t, p.Err(), "ulimit -n")
}

func TestOnlyAStaleHandshakeIsRepeated(t *testing.T) {
	for lasts, want := range map[time.Duration]int{staleAfter / 2: 1, time.Minute: 1 + maxResets} {
		p, attempts := NewPlan(patient, at(false, tcpA), timeout), 0
		var now time.Duration
		for ; p.Err() == nil; now += longestPause {
			r, _ := p.Next(now)
			p.Connected(r, now)
			now, attempts = now+lasts, attempts+1
			p.Failed(r, now, syscall.ECONNRESET)
		}
		require.Equal(t, want, attempts)
	}
}
