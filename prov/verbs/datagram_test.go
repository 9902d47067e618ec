//go:build verbs && cgo

package verbs

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// datagramNodes returns what opens endpoints on the device's first address.
func datagramNodes(t *testing.T) (open func(port string) *testenv.Node) {
	needDevice(t)
	info, err := fabric.Query(Provider(), fabric.Hints{})
	require.NoError(t, err)
	if !info.Caps.Has(fabric.Datagram) {
		t.Skip("iWARP has no datagrams")
	}
	ip := info.Devices[0].Addresses[0]
	return func(port string) *testenv.Node {
		cfg := testenv.NodeConfig{Domain: fabric.DomainConfig{Interface: ip}, Endpoint: fabric.EndpointConfig{Datagram: true}}
		if port != "" {
			cfg.Endpoint.Listen = net.JoinHostPort(ip, port)
		}
		return testenv.Open(t, Provider(), cfg)
	}
}

func TestDatagramsFollowARestart(t *testing.T) {
	open := datagramNodes(t)
	server, client := open("0"), open("")
	_, port, err := net.SplitHostPort(server.Name().String())
	require.NoError(t, err)
	peer := client.Insert(server.Name())
	sendUntil := func(what string, done func() bool) {
		client.Until(what, func() bool {
			client.Finish(client.StartSend(peer, 1, nil))
			return done()
		})
	}
	for range 2 {
		sendUntil("an arrival", func() bool { return server.Stats().Unexpected > 0 })
		server.Finish(server.StartSend(server.Await(server.StartRecv(fabric.AnyPeer, 1, nil)).Peer, 2, nil))
		client.Finish(client.StartRecv(peer, 2, nil))
		require.NoError(t, server.Close())
		before := client.Count("verbs-datagram.unreachable")
		sendUntil("a look-up that fails", func() bool { return client.Count("verbs-datagram.unreachable") > before })
		server = open(port)
	}

	last := open("") // whose Close must wait for the look-up
	last.Finish(last.StartSend(last.Insert(server.Name()), 3, nil))
	require.NoError(t, last.Close())
	server.Finish(server.StartRecv(fabric.AnyPeer, 3, nil))
}

func TestDatagramGroupsAtOneAddressStayApart(t *testing.T) {
	n := datagramNodes(t)("")
	var groups []fabric.Peer
	for _, text := range []string{"239.193.7.7:7001", "239.193.7.7:7002"} {
		name, err := fabric.ParseName(text)
		require.NoError(t, err)
		group, err := n.Join(name)
		require.NoError(t, err)
		groups = append(groups, group, n.Insert(name))
	}
	require.NoError(t, n.Leave(groups[0]))
	n.Finish(n.StartSend(groups[1], 1, nil), n.StartSend(groups[2], 2, nil), n.StartRecv(fabric.AnyPeer, 2, nil))
	_, found, err := n.Peek(fabric.RecvOp{Tag: 1})
	require.NoError(t, err)
	require.False(t, found)
}
