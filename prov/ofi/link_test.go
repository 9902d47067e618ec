//go:build ofi && cgo

package ofi

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/engine"
)

func withSockets(cfg Config) fabric.Provider {
	return engine.NewProvider("both", 1, Transport(cfg), sockets.Transport())
}

func TestMessagesKeepOffTheLifeline(t *testing.T) {
	a, _, to := pair(t, overTCP)
	a.Ping(to, 0, 8, 100_000)
	require.Equal(t, "ofi", a.Link(to).Path)
	require.Zero(t, a.Count("ofi.carried"))
}

func TestPacketsThatAreLostOrOutOfOrder(t *testing.T) {
	t.Setenv("WEFT_OFI_MIMIC", "all, loss")
	a, b, to := pair(t, overTCP)
	a.Until("a packet to be repeated, and one to come early", func() bool {
		a.Ping(to, 8, 200_000, mib)
		return a.Count("ofi.repeats") > 0 && b.Count("ofi.early") > 0
	})
	require.Zero(t, a.Stats().LinksLost)
}

func TestSendIsCompleteOnlyWhenLibfabricHasIt(t *testing.T) {
	t.Setenv("WEFT_OFI_MIMIC", "again")
	a, b, toB, toA := manualPair(t)
	for refused := a.Count("ofi.refused"); a.Count("ofi.refused") < refused+20; {
		a.Others = nil
		a.Finish(a.StartSend(toB, 1, []byte("x")))
		b.Others = nil // so the sender makes no further call
		b.Finish(b.StartRecv(toA, 1, make([]byte, 1)))
	}
	a.Others, b.Others = []*testenv.Node{b}, []*testenv.Node{a}
}

func TestNetworkThatDoesNotReachThePeer(t *testing.T) {
	t.Setenv("WEFT_OFI_MIMIC", "mute")
	cfg := testenv.NodeConfig{Domain: fabric.DomainConfig{ConnectTimeout: time.Second}}
	b := testenv.Open(t, withSockets(overTCP), cfg)
	b.ServeEcho()
	alone, both := testenv.Open(t, New(overTCP), cfg), testenv.Open(t, withSockets(overTCP), cfg)
	send, to := alone.StartSend(alone.Insert(b.Name()), 0, nil), both.Insert(b.Name())

	both.Ping(to, 8)
	require.Equal(t, "sockets", both.Link(to).Path)
	require.EqualValues(t, 1, both.Stats().Fallbacks)
	err := alone.Await(send).Err
	require.ErrorIs(t, err, fabric.ErrPeerLost)
	require.ErrorContains(t, err, "has not reached it")
}

func TestOneWellKnownAddressServesBothTransports(t *testing.T) {
	listening := testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Listen: "127.0.0.1:0"}}
	for _, c := range []struct {
		server, client fabric.Provider
		path           string
	}{
		{withSockets(overTCP), withSockets(overTCP), "ofi"},
		{withSockets(overTCP), New(overTCP), "ofi"},
		{withSockets(overTCP), sockets.Provider(), "sockets"},
		{sockets.Provider(), withSockets(overTCP), "sockets"},
		{withSockets(Config{Provider: "shm"}), withSockets(overTCP), "sockets"},
		{New(overTCP), sockets.Provider(), ""},
		{sockets.Provider(), New(overTCP), ""},
	} {
		server, client := testenv.Open(t, c.server, listening), testenv.Open(t, c.client, testenv.NodeConfig{})
		server.ServeEcho()
		to := client.Insert(server.Name())
		if err := client.StartPing(to, 8)(); c.path == "" {
			require.ErrorIs(t, err, fabric.ErrPeerLost)
		} else {
			require.NoError(t, err)
			require.Equal(t, c.path, client.Link(to).Path)
		}
	}
}

const loopback = "\x02\x00\x00\x01\x7f\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00" // and port 1

// greeting is the first note of a peer whose endpoint has that name.
func greeting(t *testing.T, name string) []byte {
	offers, err := survey(settings{Config: overTCP}, "lo")
	require.NoError(t, err)
	return wire.AppendNote(nil, wire.Greeting, wire.Hello{Packet: wire.MinPacket, Provider: offers[0].Provider, Name: name}.Append(nil))
}

func TestPeerThatHasShutItsLifelineStillHearsWhatHasCome(t *testing.T) {
	server := testenv.Open(t, New(overTCP), testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Listen: "127.0.0.1:0"}})
	conn, err := net.Dial("tcp", server.Name().String())
	require.NoError(t, err)
	_, err = conn.Write(wire.AppendNote(greeting(t, loopback), wire.Packet, make([]byte, wire.HeaderSize)))
	require.NoError(t, err)
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	answer, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.NoError(t, conn.Close())

	last := make([]byte, wire.HeaderSize)
	wire.Header{Kind: wire.Ack, Ack: 1}.Put(last)
	require.Contains(t, string(answer), string(wire.AppendNote(nil, wire.Pong, last)))
}

func TestMalformedNotesCostOneConnection(t *testing.T) {
	server := testenv.Open(t, New(overTCP), testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Listen: "127.0.0.1:0"}})
	client := testenv.Open(t, New(overTCP), testenv.NodeConfig{})
	server.ServeEcho()
	to := client.Insert(server.Name())
	client.Ping(to, 8)

	early := make([]byte, wire.HeaderSize)
	wire.Header{Kind: wire.Controls}.Put(early)
	for name, notes := range map[string][]byte{
		"an empty hello":    wire.AppendNote(nil, wire.Greeting, nil),
		"a huge note":       {'O', 0xff, 0xff, 0xff},
		"a short address":   greeting(t, "x"),
		"two hellos":        append(greeting(t, loopback), greeting(t, loopback)...),
		"an unknown note":   wire.AppendNote(greeting(t, loopback), '?', nil),
		"a short packet":    wire.AppendNote(greeting(t, loopback), wire.Packet, early[:3]),
		"an unasked access": wire.AppendNote(greeting(t, loopback), wire.Packet, new(wire.Control).Append(early)),
	} {
		conn, err := net.Dial("tcp", server.Name().String())
		require.NoError(t, err)
		require.NoError(t, conn.SetDeadline(time.Now().Add(5*time.Second))) // the connect timeout would end it too
		_, err = conn.Write(notes)
		require.NoError(t, err)
		_, err = io.ReadAll(conn)
		require.NoError(t, err, name)
		require.NoError(t, conn.Close())
	}
	client.Ping(to, 8, mib)
	require.Zero(t, server.Stats().LinksLost)
}
