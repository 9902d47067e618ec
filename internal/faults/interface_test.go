package faults

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/auto"
	"github.com/weft-fabric/weft/prov/sockets"
)

func choosing(list string) testenv.NodeConfig {
	return testenv.NodeConfig{Domain: fabric.DomainConfig{Interface: list}}
}

// traffic counts the bytes that have passed an interface of this host, in both directions.
func traffic(t *testing.T, device string) (total int) {
	table, err := os.ReadFile("/proc/thread-self/net/dev")
	require.NoError(t, err)
	_, line, _ := strings.Cut(string(table), device+":")
	for _, column := range []int{0, 8} {
		n, err := strconv.Atoi(strings.Fields(line)[column])
		require.NoError(t, err)
		total += n
	}
	return total
}

func TestTrafficLeavesByTheChosenInterface(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		slow, fast  string // with %d for the host
		here, there string // the choices
		listen      string
	}{
		"dialer alone":      {slow: "10.1.0.%d/24", fast: "10.2.0.%d/24", here: "fast"},
		"by subnet":         {slow: "10.1.0.%d/24", fast: "10.2.0.%d/24", here: "10.2.0.0/16"},
		"by exclusion":      {slow: "fd00:1::%d/64", fast: "fd00:2::%d/64", here: "^s*"},
		"one subnet":        {slow: "10.1.1.%d/16", fast: "10.1.2.%d/16", here: "fast", there: "fast"},
		"one subnet, IPv6":  {slow: "fd00::1:%d/64", fast: "fd00::2:%d/64", here: "fast", there: "fast"},
		"one subnet, known": {slow: "10.1.1.%d/16", fast: "10.1.2.%d/16", here: "fast", there: "fast", listen: ":7000"},
	} {
		t.Run(name, func(t *testing.T) {
			w := twoHosts(t, auto.Provider())
			if w == nil {
				return
			}
			w.here.Join(w.there, "slow", fmt.Sprintf(c.slow, 1), fmt.Sprintf(c.slow, 2))
			w.here.Join(w.there, "fast", fmt.Sprintf(c.fast, 1), fmt.Sprintf(c.fast, 2))
			theirs := choosing(c.there)
			theirs.Endpoint.Listen = c.listen
			w.card = openPeer(w.process, theirs)
			n := testenv.Open(t, auto.Provider(), choosing(c.here))
			n.Ping(n.Insert(w.card.Name), mib)
			require.Greater(t, traffic(t, "fast"), 2*mib)
			require.Less(t, traffic(t, "slow"), 10_000)
			if c.listen != "" {
				w.there.Do(func() {
					_, err := testenv.TryOpen(t, sockets.Provider(), theirs)
					require.ErrorIs(t, err, syscall.EADDRINUSE)
				})
			}
		})
	}
}

// Both interfaces have a default route, and the peer is on neither subnet.
func TestChosenInterfaceWithTheWorseRoute(t *testing.T) {
	w := twoHosts(t, sockets.Provider())
	if w == nil {
		return
	}
	w.here.Join(w.there, "slow", "10.1.0.1/24", "10.1.0.2/24")
	w.here.Join(w.there, "fast", "10.2.0.1/24", "10.2.0.2/24")
	w.there.IP("address add 10.7.0.2/32 dev lo")
	w.here.IP("route add default via 10.1.0.2 metric 1")
	w.card = openPeer(w.process, choosing("10.7.0.2"))
	cfg := choosing("fast")
	cfg.Domain.ConnectTimeout = 200 * time.Millisecond
	n := testenv.Open(t, sockets.Provider(), cfg)
	err := n.Await(n.StartSend(n.Insert(w.card.Name), 1, nil)).Err
	require.ErrorIs(t, err, syscall.ENETUNREACH)
	require.ErrorContains(t, err, "WEFT_INTERFACE): fast (10.2.0.1)")

	w.here.IP("route add default via 10.2.0.2 metric 2")
	n = testenv.Open(t, sockets.Provider(), choosing("fast"))
	n.Ping(n.Insert(w.card.Name), mib)
	require.Less(t, traffic(t, "slow"), 10_000)
}

// The subnets of the wire lead nowhere that the peer listens.
func TestAddressIsOfferedWhateverHoldsIt(t *testing.T) {
	t.Parallel()
	for _, holder := range []string{"lo", "br-lan"} {
		t.Run(holder, func(t *testing.T) {
			w := twoHosts(t, sockets.Provider())
			if w == nil {
				return
			}
			w.wire()
			w.there.IP("link add name br-lan type bridge")
			w.there.Raise(holder, "10.7.0.2/32")
			w.there.IP("route add 10.7.0.1 via 10.1.0.1")
			w.here.IP("route add 10.7.0.2 via 10.1.0.2", "address add 10.7.0.1/32 dev lo")
			w.filter("ip daddr 10.1.0.0/24 drop")
			w.card = openPeer(w.process, testenv.NodeConfig{})
			n := testenv.Open(t, sockets.Provider(), choosing("10.7.0.1"))
			peer := n.Insert(w.card.Name)
			n.Ping(peer, 8)
			require.Regexp(t, `^10\.7\.0\.1:\d+ to 10\.7\.0\.2:`, n.Link(peer).Detail)
		})
	}
}

func TestUnusableAddressSpoilsNoOther(t *testing.T) {
	w := twoHosts(t, auto.Provider())
	if w == nil {
		return
	}
	w.wire()
	for i, h := range []testenv.Host{w.here, w.there} {
		h.Sysctl("ipv6/conf/eth0/dad_transmits", "1000") // so that the address stays tentative
		h.IP(fmt.Sprintf("address add fd00::%d/64 dev eth0", i+1), "link add name down0 type veth peer name down1")
	}
	w.open(t, auto.Provider(), choosing("down0,eth0"))
	w.work(t)
	require.NotContains(t, w.card.Name.String(), "fd00")
	require.Contains(t, w.Log(), "fd00::1")
	require.Contains(t, w.Log(), "down0")

	_, err := testenv.TryOpen(t, auto.Provider(), choosing("fd00::1"))
	require.ErrorContains(t, err, "WEFT_INTERFACE")
}

func TestWrongSettingIsAnErrorUnderEveryProvider(t *testing.T) {
	for variable, value := range map[string]string{
		"WEFT_INTERFACE": "lo,eht0", "WEFT_TRANSPORTS": "shm,tcp", "WEFT_PORT_RANGE": "9-8", "WEFT_ADVERTISE": "0.0.0.0",
		"WEFT_SHARED_DIR": "/proc/self/status", "WEFT_EAGER_LIMIT": "big", "WEFT_WAIT": "50",
	} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, value)
			_, err := fabric.Discover(fabric.Hints{})
			require.ErrorContains(t, err, variable)
			for _, p := range providers {
				_, err := fabric.Query(p, fabric.Hints{})
				require.ErrorIs(t, err, fabric.ErrInvalid)
				require.ErrorContains(t, err, variable)
			}
		})
	}
}
