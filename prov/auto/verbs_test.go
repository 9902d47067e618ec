//go:build verbs && cgo

package auto_test

import (
	"bytes"
	"context"
	"net"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/auto"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/prov/verbs"
)

func needRDMA(t *testing.T) {
	if _, err := fabric.Query(verbs.Provider(), fabric.Hints{}); err != nil {
		t.Skipf("needs an RDMA device; run scripts/test-verbs: %v", err)
	}
}

// pathTaken moves a large message and a remote write from an auto endpoint to
// one of another provider, and returns the first one's account of it.
func pathTaken(t *testing.T, other fabric.Provider) (fabric.PeerInfo, fabric.Stats) {
	var eps [2]fabric.Endpoint
	var cqs [2]fabric.CQ
	var av fabric.AddressVector
	for i, p := range []fabric.Provider{other, auto.Provider()} {
		info, err := fabric.Query(p, fabric.Hints{})
		require.NoError(t, err)
		domain, err := info.Open()
		require.NoError(t, err)
		defer func() { require.NoError(t, domain.Close()) }()
		cqs[i], err = domain.OpenCQ(fabric.CQConfig{})
		require.NoError(t, err)
		av, err = domain.OpenAddressVector()
		require.NoError(t, err)
		eps[i], err = domain.OpenEndpoint(fabric.EndpointConfig{CQ: cqs[i], Addresses: av})
		require.NoError(t, err)
	}
	target, source := eps[0], eps[1]
	peer, err := av.Insert(target.Name())
	require.NoError(t, err)
	out := bytes.Repeat([]byte("weft!"), 40_000)
	received, written := make([]byte, len(out)), make([]byte, len(out))
	region, err := target.Register(written, fabric.RegionConfig{Access: fabric.RemoteWrite})
	require.NoError(t, err)
	require.NoError(t, target.Recv(received, fabric.RecvOp{}))
	require.NoError(t, source.Send(out, fabric.SendOp{To: peer}))
	require.NoError(t, source.Write(out, fabric.RMAOp{Peer: peer, Region: region.Handle()}))

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for _, cq := range []fabric.CQ{cqs[0], cqs[1], cqs[1]} {
		var done [1]fabric.Completion
		_, err := cq.Wait(ctx, done[:])
		require.NoError(t, err)
		require.NoError(t, done[0].Err)
	}
	require.True(t, bytes.Equal(out, received) && bytes.Equal(out, written))
	info, err := source.PeerInfo(peer)
	require.NoError(t, err)
	return info, source.Stats()
}

func TestVerbsInOrderOfPreference(t *testing.T) {
	needRDMA(t)
	for path, other := range map[string]fabric.Provider{"shm": auto.Provider(), "verbs": verbs.Provider(), "sockets": sockets.Provider()} {
		info, stats := pathTaken(t, other)
		require.Equal(t, path, info.Path, info.Reason)
		require.Equal(t, path == "verbs", stats.Transport["verbs.writes"] == 1)
	}
}

func TestVerbsWhereSharedMemoryFails(t *testing.T) {
	needRDMA(t)
	const mark = "AUTO_TEST_DENY_MEMFD"
	if os.Getenv(mark) == "" {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), mark+"=1")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		require.Contains(t, string(out), "--- PASS")
		return
	}
	require.NoError(t, testenv.DenySyscalls(unix.EPERM, unix.SYS_MEMFD_CREATE))
	info, stats := pathTaken(t, auto.Provider())
	require.Equal(t, "verbs", info.Path, info.Reason)
	require.Contains(t, info.Reason, "memfd_create")
	require.Contains(t, info.Detail, "GID")
	require.EqualValues(t, 1, stats.Transport["verbs.writes"])
}

func TestRoutesOverVerbs(t *testing.T) {
	needRDMA(t)
	info, err := fabric.Query(verbs.Provider(), fabric.Hints{})
	require.NoError(t, err)
	device := info.Devices[0]
	for _, choice := range []string{device.Name + ":1", device.Name[:2] + "*", device.Addresses[0] + "/32", "^lo"} {
		infos, err := fabric.Discover(fabric.Hints{Config: fabric.DomainConfig{Interface: choice}})
		require.NoError(t, err, choice)
		require.Equal(t, []string{"auto", "verbs"}, []string{infos[0].Provider, infos[1].Provider}, choice)
	}
	_, err = fabric.Discover(fabric.Hints{Config: fabric.DomainConfig{Interface: device.Name + ":99"}})
	require.ErrorContains(t, err, "WEFT_INTERFACE")

	cfg := fabric.DomainConfig{Interface: device.Name + ":1", Transports: "^shm", PortRange: "7300-7309", ConnectTimeout: time.Minute}
	server := testenv.Open(t, auto.Provider(), testenv.NodeConfig{Domain: cfg})
	server.ServeEcho()
	require.Regexp(t, `^verbs/\S+:730\d .*sockets/\S+:730\d`, server.Name().String())
	client := testenv.Open(t, auto.Provider(), testenv.NodeConfig{Domain: cfg, Endpoint: fabric.EndpointConfig{DialOnly: true}})
	peer := client.Insert(server.Name())
	client.Ping(peer, 8, 100_000)
	require.Equal(t, "verbs", client.Link(peer).Path)

	parts := server.Name().Parts()
	parts.Addresses = slices.DeleteFunc(parts.Addresses, func(a fabric.Address) bool { return a.Transport == "verbs" })
	parts.Addresses = append(parts.Addresses, fabric.Address{Transport: "verbs", Addr: net.JoinHostPort(device.Addresses[0], "7310")})
	name, err := parts.Name()
	require.NoError(t, err)
	other := testenv.Open(t, auto.Provider(), testenv.NodeConfig{Domain: cfg})
	other.Ping(other.Insert(name), 8)
	require.EqualValues(t, 1, other.Stats().Fallbacks)
}
