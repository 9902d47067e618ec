package faults

import (
	"os"
	"path/filepath"
	"strings"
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

func listening(at string) testenv.NodeConfig {
	return testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Listen: at}}
}

func named(t *testing.T, hostPort string) fabric.Name {
	name, err := fabric.ParseName(hostPort)
	require.NoError(t, err)
	return name
}

// useHosts gives an isolated test a file of its own for /etc/hosts.
func useHosts(t *testing.T, text string) {
	file := filepath.Join(t.TempDir(), "hosts")
	require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
	require.NoError(t, unix.Mount(file, "/etc/hosts", "", unix.MS_BIND, ""))
}

// publish has a host pass what comes for 10.8.0.2:80 to its own port 7000.
func (w *pair) publish() {
	w.there.NFT("add table ip nat", "add chain ip nat in { type nat hook prerouting priority -100; }",
		"add rule ip nat in ip daddr 10.8.0.2 tcp dport 80 dnat to 10.1.0.2:7000")
	w.here.IP("route add 10.8.0.2 via 10.1.0.2")
}

func TestPeerInsertedByHostName(t *testing.T) {
	t.Parallel()
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		if !testenv.Isolate(t) {
			return
		}
		useHosts(t, "127.0.1.1 debian\n127.0.0.9 other\n")
		for _, host := range []string{"debian", "other"} {
			for _, insertFirst := range []bool{true, false} {
				a, b := testenv.Open(t, p, listening(":7000")), testenv.Open(t, p, listening(":7001"))
				if insertFirst {
					a.Insert(named(t, host+":7001"))
				}
				b.Finish(b.StartSend(b.Insert(named(t, host+":7000")), 1, nil))
				a.Arrived(fabric.AnyPeer, 1)
				a.Finish(a.StartRecv(a.Insert(named(t, host+":7001")), 1, nil))
				require.EqualValues(t, 1, a.Stats().LinksMade)
				require.NoError(t, a.Domain.Close())
				require.NoError(t, b.Domain.Close())
			}
		}
	})
}

func TestPeerInsertedByTranslatedAddress(t *testing.T) {
	acrossHosts(t, func(t *testing.T, p fabric.Provider, w *pair) {
		w.wire()
		w.publish()
		openPeer(w.process, listening(":7000"))
		n := testenv.Open(t, p, testenv.NodeConfig{})
		n.ServeEcho()
		peer := n.Insert(named(t, "10.8.0.2:80"))
		command(w.process, order{To: n.Name(), Ping: someSizes})
		n.Ping(peer, someSizes...)
		require.Contains(t, n.Link(peer).Reason, "the peer dialed")
		require.EqualValues(t, 1, n.Stats().LinksMade)
	})
}

func TestAdvertisedAddress(t *testing.T) {
	acrossHosts(t, func(t *testing.T, p fabric.Provider, w *pair) {
		w.wire()
		w.publish()
		w.there.NFT("add table ip direct", "add chain ip direct in { type filter hook prerouting priority -200; }",
			"add rule ip direct in ip daddr 10.1.0.2 drop")
		w.card = openPeer(w.process, testenv.NodeConfig{Domain: fabric.DomainConfig{Advertise: "10.8.0.2:80", PortRange: "7000"}})
		n := testenv.Open(t, p, testenv.NodeConfig{})
		peer := n.Insert(w.card.Name)
		n.Ping(peer, 8)
		require.Contains(t, n.Link(peer).Detail, "to 10.8.0.2:80")

		useHosts(t, "10.8.0.1 outside\n")
		cfg := fabric.DomainConfig{Advertise: "outside", PortRange: "7100"}
		server := testenv.Open(t, p, testenv.NodeConfig{Domain: cfg, Endpoint: fabric.EndpointConfig{Listen: ":7001"}})
		require.Equal(t, "outside:7001", server.Name().String())
		info, err := server.PeerInfo(server.Insert(server.Name()))
		require.NoError(t, err)
		require.Equal(t, "self", info.Path)
		require.Contains(t, testenv.Open(t, p, testenv.NodeConfig{Domain: cfg}).Name().String(), "sockets/10.8.0.1:7100 sockets/10.1.0.1:7100")
	})
}

func TestSilentAddressCostsOneLinkAtMost(t *testing.T) {
	w := twoHosts(t, sockets.Provider())
	if w == nil {
		return
	}
	w.wire()
	w.here.Join(w.there, "eth1", "10.2.0.1/24", "10.2.0.2/24")
	w.there.IP("route add default via 10.1.0.1") // which puts eth0 first
	w.filter("iifname eth0 drop")
	w.open(t, sockets.Provider(), testenv.NodeConfig{})
	w.Ping(w.peer, 8)
	require.Contains(t, w.Link(w.peer).Reason, "no answer")

	var second *testenv.Node
	w.there.Do(func() { second = testenv.Open(t, sockets.Provider(), testenv.NodeConfig{}) })
	second.ServeEcho()
	peer := w.Insert(second.Name())
	w.Ping(peer, 8)
	require.NotContains(t, w.Link(peer).Reason, "no answer")
}

// The name is as a clone of this machine would have made it.
func TestOtherHostThatSeemsToBeThisOne(t *testing.T) {
	acrossHosts(t, func(t *testing.T, p fabric.Provider, w *pair) {
		w.wire()
		w.open(t, p, testenv.NodeConfig{})
		parts := w.card.Name.Parts()
		parts.Host = w.Name().Parts().Host
		require.NoError(t, w.Addresses.Remove(w.peer))
		name, err := parts.Name()
		require.NoError(t, err)
		w.Ping(w.Insert(name), someSizes...)
	})
}

func TestFallbackIsLoggedAndCounted(t *testing.T) {
	open := func(transports string) *testenv.Node {
		return testenv.Open(t, auto.Provider(), testenv.NodeConfig{Domain: fabric.DomainConfig{Transports: transports}})
	}
	server := open("")
	server.ServeEcho()
	parts := server.Name().Parts()
	parts.Addresses[0].Addr = "nobody"
	broken, err := parts.Name()
	require.NoError(t, err)
	for _, c := range []struct {
		transports string
		name       fabric.Name
		path       string
		fallbacks  int
	}{{"", server.Name(), "shm", 0}, {"", broken, "sockets", 1}, {"^shm", server.Name(), "sockets", 0}} {
		n := open(c.transports)
		peer := n.Insert(c.name)
		n.Ping(peer, 8)
		require.Equal(t, c.path, n.Link(peer).Path)
		require.EqualValues(t, c.fallbacks, n.Stats().Fallbacks)
		require.Equal(t, c.fallbacks, strings.Count(n.Log(), `level=WARN msg="fell back`))
		require.Equal(t, c.transports == "", strings.Contains(n.Name().String(), "shm/"))
	}
}

func TestContainersThatShareAFolder(t *testing.T) {
	t.Parallel()
	for _, listen := range []string{"", ":7000"} {
		t.Run("listen"+listen, func(t *testing.T) {
			w := twoHosts(t, auto.Provider())
			if w == nil {
				return
			}
			w.wire()
			in := func(dir string) testenv.NodeConfig {
				return testenv.NodeConfig{Domain: fabric.DomainConfig{SharedDir: dir}}
			}
			dir := filepath.Join(t.TempDir(), strings.Repeat("long", 40))
			require.NoError(t, os.Mkdir(dir, 0o700))
			files := func() []string {
				names, err := filepath.Glob(filepath.Join(dir, "*"))
				require.NoError(t, err)
				return names
			}
			theirs := in(dir)
			theirs.Endpoint.Listen = listen
			w.card = openPeer(w.process, theirs)
			for folder, path := range map[string]string{dir: "shm", "": "sockets", t.TempDir(): "sockets"} {
				n := testenv.Open(t, auto.Provider(), in(folder))
				peer := n.Insert(w.card.Name)
				n.Ping(peer, someSizes...)
				require.Equal(t, path, n.Link(peer).Path)
				require.Zero(t, n.Stats().Fallbacks)
				require.NoError(t, n.Domain.Close())
			}

			if listen != "" {
				theirs.Endpoint.Listen = ":7001"
				old := testenv.Open(t, auto.Provider(), theirs)
				require.NoError(t, old.SetListening(false))
				require.Len(t, files(), 1)
				successor := testenv.Open(t, auto.Provider(), theirs)
				require.NoError(t, old.Domain.Close())
				require.Len(t, files(), 2, "the successor's file stays")
				require.NoError(t, successor.Domain.Close())
			}
			require.Len(t, files(), 1, "a closed endpoint leaves no file")
			sweep := func() {
				require.NoError(t, os.Chtimes(files()[0], time.Time{}, time.Now().Add(-time.Hour)))
				require.NoError(t, testenv.Open(t, shm.Provider(), in(dir)).Domain.Close())
			}
			sweep()
			require.Len(t, files(), 1)
			w.process.Kill()
			sweep()
			require.Empty(t, files())
		})
	}
}
