package sockets_test

import (
	"encoding/binary"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/sockets"
)

func openDatagrams(t *testing.T, listen string) *testenv.Node {
	return testenv.Open(t, sockets.Provider(), testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Datagram: true, Listen: listen}})
}

func named(t *testing.T, text string) fabric.Name {
	name, err := fabric.ParseName(text)
	require.NoError(t, err)
	return name
}

// capture returns a packet that any endpoint without a key admits, and a socket to send such by.
func capture(t *testing.T) ([]byte, *net.UDPConn) {
	raw, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { _ = raw.Close() })
	n, packet := openDatagrams(t, ""), make([]byte, 100)
	n.Finish(n.StartSend(n.Insert(named(t, raw.LocalAddr().String())), 7, []byte("hello")))
	size, err := raw.Read(packet)
	require.NoError(t, err)
	return packet[:size], raw
}

func writer(t *testing.T, raw *net.UDPConn, to *testenv.Node) func([]byte) {
	at, err := net.ResolveUDPAddr("udp4", to.Name().String())
	require.NoError(t, err)
	return func(packet []byte) {
		_, err := raw.WriteToUDP(packet, at)
		require.NoError(t, err)
	}
}

func TestMalformedDatagramsAreCounted(t *testing.T) {
	good, raw := capture(t)
	require.Equal(t, "wd\x01\x00\x00\x00\x05\x00", string(good[:8]))
	n := openDatagrams(t, "127.0.0.1:0")
	write, buf := writer(t, raw, n), make([]byte, 8)
	id := n.StartRecv(fabric.AnyPeer, 7, buf)
	bad := [][]byte{nil, good[:10], good[:len(good)-1], append(good[:len(good):len(good)], 0), make([]byte, 65000)}
	for _, at := range []int{0, 2, 3, 5, 6, 8, 15} {
		packet := append([]byte(nil), good...)
		packet[at] ^= 0x40
		bad = append(bad, packet)
	}
	for _, packet := range append(bad, good) {
		write(packet)
	}
	require.Equal(t, "hello", string(buf[:n.Await(id).Len]))
	require.EqualValues(t, len(bad), n.Stats().Rejected)
	require.Zero(t, n.Stats().Unexpected)
}

func TestAFloodOfSendersIsBounded(t *testing.T) {
	const kept, senders = 16384, 40000
	packet, raw := capture(t)
	n := openDatagrams(t, "127.0.0.1:0")
	write := writer(t, raw, n)
	write(packet)
	first := n.Await(n.StartRecv(fabric.AnyPeer, 7, make([]byte, 8))).Peer
	waiting := n.StartRecv(first, 8, nil)
	for i := range uint64(senders) {
		binary.LittleEndian.PutUint64(packet[24:], i)
		if write(packet); i%100 == 99 {
			n.Until("the packets", func() bool { return n.Stats().Unexpected+n.Stats().Recvs > i })
		}
	}
	require.ErrorIs(t, n.Await(waiting).Err, fabric.ErrBadPeer)
	n.Until("the drops", func() bool { return n.Stats().Dropped == senders-kept })
	require.Len(t, n.PeerStats(), 1+kept)
	require.ErrorIs(t, n.Send(nil, fabric.SendOp{To: first}), fabric.ErrBadPeer)
}

func TestDatagramsBetweenHosts(t *testing.T) {
	for _, family := range []struct{ here, there, second, group string }{
		{"10.1.0.1/24", "10.1.0.2/24", "10.1.0.3", "239.1.2.3"},
		{"fd01::1/64", "fd01::2/64", "fd01::3", "ff15::1234"},
	} {
		t.Run(family.group, func(t *testing.T) {
			if testenv.Role(t, "host", func(p *testenv.Pipe) { p.Next(new(int)) }) || !testenv.Isolate(t) {
				return
			}
			_, there := testenv.StartHost(t, "host")
			here := testenv.Here(t)
			here.Join(there, "wire", family.here, family.there)
			there.Raise("wire", family.second+family.there[len(family.there)-3:])
			var server, other *testenv.Node
			there.Do(func() {
				server, other = openDatagrams(t, ":7000"), openDatagrams(t, "")
			})
			client := openDatagrams(t, "")
			pass := func(from, to *testenv.Node, peer fabric.Peer, count, size int) (sender fabric.Peer) {
				for i := range uint64(count) {
					require.NoError(t, from.Send(testenv.Pattern(i, size), fabric.SendOp{To: peer, Tag: i, Flags: fabric.Quiet | fabric.More}))
				}
				require.NoError(t, from.Flush(t.Context(), peer))
				for i := range uint64(count) {
					buf := make([]byte, size)
					sender = to.Await(to.StartRecv(fabric.AnyPeer, i, buf)).Peer
					testenv.Same(t, testenv.Pattern(i, size), buf)
				}
				return sender
			}
			// An answer comes from the address that was asked, whichever that is.
			for _, name := range []fabric.Name{server.Name(), named(t, net.JoinHostPort(family.second, "7000")), other.Name()} {
				to, peer := server, client.Insert(name)
				if name == other.Name() {
					to = other
				}
				require.Equal(t, peer, pass(to, client, pass(client, to, peer, 1, 8), 1, 8))
			}
			peer, sends := client.Insert(other.Name()), client.Count("sockets-datagram.sends")
			pass(client, other, peer, 40, 1396)
			require.Less(t, client.Count("sockets-datagram.sends")-sends, uint64(40))
			require.ErrorIs(t, client.Send(make([]byte, 1397), fabric.SendOp{To: peer}), fabric.ErrInvalid)

			group := named(t, net.JoinHostPort(family.group, "7000"))
			there.Do(func() {
				_, err := other.Join(named(t, net.JoinHostPort(family.group, "7001")))
				require.NoError(t, err)
				_, err = other.Join(group) // whose port the server has for all addresses
				require.ErrorContains(t, err, "in use")
			})
			pass(client, other, client.Insert(named(t, net.JoinHostPort(family.group, "7001"))), 5, 1000)

			here.IP("link set dev wire mtu 1300") // too narrow for the segments
			pass(client, other, peer, 10, 1396)
		})
	}
}

// Packets for a neighbour that does not answer yet stay in their socket's buffer, and fill it.
func TestDatagramsWaitForAFullSocket(t *testing.T) {
	if testenv.Role(t, "host", func(p *testenv.Pipe) { p.Next(new(int)) }) || !testenv.Isolate(t) {
		return
	}
	_, there := testenv.StartHost(t, "host")
	here := testenv.Here(t)
	here.Join(there, "wire", "10.1.0.1/24", "10.1.0.2/24")
	here.Sysctl("ipv4/neigh/wire/retrans_time_ms", "20")
	here.Sysctl("ipv4/neigh/wire/mcast_solicit", "10000")
	var server *testenv.Node
	there.Do(func() { server = openDatagrams(t, ":7000") })
	client := testenv.Open(t, sockets.Provider(), testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Datagram: true, SendQueue: 4}})
	for fd := range 100 {
		if protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol == unix.IPPROTO_UDP {
			require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 1))
		}
	}
	peer, sent := client.Insert(named(t, "10.1.0.3:7000")), uint64(0)
	for ; client.Send(make([]byte, 1000), fabric.SendOp{To: peer, Flags: fabric.Inject}) == nil; sent++ {
		require.Less(t, sent, uint64(100), "there is no back-pressure")
	}
	require.EqualValues(t, 1, client.Stats().Refused)
	there.Raise("wire", "10.1.0.3/24")
	server.Until("all that was accepted", func() bool { return server.Stats().Unexpected == sent })
}

func TestDatagramsKeepFlowingAsThePartnerChanges(t *testing.T) {
	if !testenv.Isolate(t) { // so that a socket may take all addresses, and a port may stay unused
		return
	}
	for _, listen := range []string{"", "127.0.0.1:7000"} {
		n, others := openDatagrams(t, listen), make([]*testenv.Node, 3)
		for i := range others {
			others[i] = openDatagrams(t, "127.0.0.1:0")
		}
		exchange := func(other *testenv.Node, times int) {
			peer := n.Insert(other.Name())
			for range times {
				n.Finish(n.StartSend(peer, 1, nil))
				other.Finish(other.StartSend(other.Await(other.StartRecv(fabric.AnyPeer, 1, nil)).Peer, 2, nil))
				n.Finish(n.StartRecv(peer, 2, nil))
			}
		}
		exchange(others[0], 1)
		before := testenv.Descriptors(t)
		for _, partner := range others[:2] {
			exchange(partner, 300)
			for _, other := range others {
				exchange(other, 2)
			}
		}
		require.Equal(t, before+3, testenv.Descriptors(t), "one more socket for each that has had a partner")
		if listen != "" {
			_, err := testenv.TryOpen(t, sockets.Provider(), testenv.NodeConfig{Endpoint: fabric.EndpointConfig{Datagram: true, Listen: listen}})
			require.ErrorIs(t, err, unix.EADDRINUSE)
		}

		name := others[1].Name() // whose absence a connected socket hears of
		require.NoError(t, others[1].Close())
		for range 3 {
			n.Finish(n.StartSend(n.Insert(name), 1, nil))
		}
		exchange(openDatagrams(t, name.String()), 2)
	}
}
