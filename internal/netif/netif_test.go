package netif

import (
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

func TestRanking(t *testing.T) {
	if !testenv.Isolate(t) {
		return
	}
	listed := func() string {
		all, err := All()
		require.NoError(t, err)
		return Describe(reachable(all))
	}
	require.Equal(t, "none", listed())

	here := testenv.Here(t)
	here.IP("link add name docker0 type bridge", "link add name down0 type veth peer name unplugged",
		"address add 10.8.0.1/24 dev down0")
	here.Raise("docker0", "172.17.0.1/16")
	require.Equal(t, "docker0 (172.17.0.1)", listed(), "a bridge is better than nothing")

	here.Raise("unplugged", "10.9.0.1/24")
	here.IP("link add name two type veth peer name one")
	here.Raise("one", "fd00::1/64")
	here.Raise("two", "10.2.0.1/24")
	// The kernel notes a carrier up to a second late. That may change the order, and no more.
	require.ElementsMatch(t, []string{"two (10.2.0.1)", "one (fd00::1)", "unplugged (10.9.0.1)"}, strings.Split(listed(), ", "))
	require.Eventually(t, func() bool {
		return listed() == "two (10.2.0.1), one (fd00::1), unplugged (10.9.0.1)"
	}, testenv.Patience, time.Millisecond)

	here.Raise("one", "10.1.0.1/24")
	here.IP("route add default via 10.1.0.2")
	require.Equal(t, "one (10.1.0.1), one (fd00::1), two (10.2.0.1), unplugged (10.9.0.1)", listed())

	here.Raise("docker0", "10.6.0.1/24")
	here.IP("address add 10.7.0.1/32 dev lo", "address add 169.254.0.1/32 dev lo")
	require.Equal(t, "one (10.1.0.1), one (fd00::1), two (10.2.0.1), unplugged (10.9.0.1), lo (10.7.0.1), docker0 (10.6.0.1)", listed())
}

var someAddrs = []Addr{
	{IP: netip.MustParseAddr("10.1.0.1"), Interface: "eth0"},
	{IP: netip.MustParseAddr("fd00::1"), Interface: "eth0"},
	{IP: netip.MustParseAddr("10.2.0.1"), Interface: "eth1"},
	{IP: netip.MustParseAddr("127.0.0.1"), Interface: "lo", rank: rankLoopback},
}

// someHost has a card with two IPoIB ports, and one for RoCE.
func someHost(t testing.TB) host {
	root := t.TempDir()
	for file, text := range map[string]string{
		"mlx4_0/ports/1/state": "", "mlx4_0/ports/2/state": "", "mlx4_0/device/net/ib0/dev_port": "0\n", "mlx4_0/device/net/ib1/dev_port": "1\n",
		"mlx4_0/device/net/ib1/upper_bond0": "", "mlx5_0/ports/1/gid_attrs/ndevs/3": "eth1\n",
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, file)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(root, file), []byte(text), 0o600))
	}
	return host{
		addrs: append(slices.Clone(someAddrs),
			Addr{IP: netip.MustParseAddr("10.3.0.1"), Interface: "ib0"}, Addr{IP: netip.MustParseAddr("10.4.0.1"), Interface: "bond0"}),
		interfaces: []string{"eth0", "eth1", "lo", "ib0", "ib1", "bond0"},
		rdma:       rdmaDevices(root),
	}
}

func TestChoose(t *testing.T) {
	h := someHost(t)
	for setting, want := range map[string]string{
		"eth1":                 "10.2.0.1",
		" eth1 , eth0\n":       "10.2.0.1 10.1.0.1 fd00::1",
		"ETH1;lo":              "10.2.0.1 127.0.0.1",
		"[fd00::1],eth0":       "fd00::1 10.1.0.1",
		"::ffff:10.2.0.1":      "10.2.0.1",
		"10.2.0.0/15":          "10.2.0.1 10.3.0.1",
		"10.2.3.4/16 fd00::/8": "10.2.0.1 fd00::1",
		"ib*":                  "10.3.0.1",
		"ib1,eth1":             "10.2.0.1",
		"eth*,^fd00::/8":       "10.1.0.1 10.2.0.1",
		"^eth0,^docker0":       "10.2.0.1 10.3.0.1 10.4.0.1",
		"^eth*,^mlx*":          "127.0.0.1",
		"mlx4_0":               "10.3.0.1 10.4.0.1",
		"mlx4_0:2,mlx5_0:1":    "10.4.0.1 10.2.0.1",
		"mlx*:1":               "10.2.0.1 10.3.0.1",
	} {
		c, err := h.choose(setting)
		require.NoError(t, err, setting)
		var ips []string
		for _, a := range c.Chosen {
			ips = append(ips, a.IP.String())
		}
		require.Equal(t, want, strings.Join(ips, " "), setting)
	}
	for setting, want := range map[string]string{
		"eth0,eth": `"eth"`, "eth0,10.9.0.1": `"10.9.0.1"`, "eth0,wl*": `"wl*"`, "10.9.0.0/16": "eth1 (10.2.0.1)", "mlx5_0:2": `"mlx5_0:2"`,
		"ib1": "leaves none", "eth0,^eth*": "leaves none", "^10.1.0.0/33": "no subnet", "^ib[": "no pattern", ",": "empty", "^docker0,lo": `"^lo"`,
	} {
		_, err := h.choose(setting)
		require.ErrorIs(t, err, fabric.ErrInvalid, setting)
		require.ErrorContains(t, err, want, setting)
	}
}

func FuzzChoose(f *testing.F) {
	h := someHost(f)
	f.Add("eth*,mlx4_0:2,^10.1.0.0/16")
	f.Fuzz(func(t *testing.T, setting string) {
		c, err := h.choose(setting)
		require.Equal(t, err == nil, len(c.Chosen) > 0)
		require.Subset(t, h.addrs, c.Chosen)
	})
}

func TestSpread(t *testing.T) {
	require.Equal(t, "eth0 (10.1.0.1), eth1 (10.2.0.1)", Describe(Spread(someAddrs[:3], 2)))
	require.Equal(t, someAddrs, Spread(someAddrs, 9))
}

func TestOwner(t *testing.T) {
	for ip, want := range map[string]string{"fd00::1": "eth0", "10.2.0.1": "eth1", "10.2.0.2": "", "127.0.1.1": "lo"} {
		require.Equal(t, want, Owner(someAddrs, netip.MustParseAddr(ip)), ip)
	}
	require.Empty(t, Owner(someAddrs, netip.Addr{}))
}
