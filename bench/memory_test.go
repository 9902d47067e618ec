package bench

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func TestMemoryOfAnIdlePeer(t *testing.T) {
	const n = 21 // endpoints, all linked: 420 peers on as many descriptors
	s := newSide(t, "sockets")
	var (
		eps   []fabric.Endpoint
		peers []fabric.Peer
	)
	for i := range n {
		eps = append(eps, s.endpoint())
		peers = append(peers, s.insert(eps[i]))
	}
	buf := make([]byte, 100<<10) // large enough to use the links' buffers
	before := heapInUse()
	for i, ep := range eps {
		for j := range i {
			s.ok(eps[j].Recv(buf, fabric.RecvOp{}))
			s.ok(ep.Send(buf, fabric.SendOp{To: peers[j]}))
			await(2, s)
		}
	}
	each := (heapInUse() - before) / (n * (n - 1))
	t.Logf("%d bytes for each peer", each)
	require.Equal(t, n-1, eps[0].Stats().Links)
	require.LessOrEqual(t, each, 16<<10)
}

func TestMemoryOfAnUnusedAddress(t *testing.T) {
	const n = 100_000
	s := newSide(t, "auto")
	parts := s.endpoint().Name().Parts()
	parts.Addresses = append(parts.Addresses, // as on a host with two networks
		fabric.Address{Transport: "sockets", Addr: "198.51.100.123:45678"},
		fabric.Address{Transport: "sockets", Addr: "[2001:db8:1234:5678::9abc]:45678"})
	before := heapInUse()
	for i := range n {
		binary.LittleEndian.PutUint64(parts.Secret[:], uint64(i))
		name, err := parts.Name()
		s.ok(err)
		_, err = s.av.Insert(name)
		s.ok(err)
	}
	each := (heapInUse() - before) / n
	t.Logf("%d bytes for each address, its name included", each)
	require.Greater(t, each, 100, "the names must have been kept")
	require.LessOrEqual(t, each, 256)
}

// talkAllToAll has so many endpoints, which all know each other, send each other more
// than their rings hold. It returns the bytes of all their segments.
func talkAllToAll(tb testing.TB, n int) (shared uint64) {
	const size, count = 16 << 10, 4 // small enough to go through the rings
	s := newSide(tb, "shm")
	eps, peers := make([]fabric.Endpoint, n), make([]fabric.Peer, n)
	for i := range eps {
		eps[i] = s.endpoint()
		peers[i] = s.insert(eps[i])
	}
	out, in := make([]byte, size), make([]byte, size)
	for i, from := range eps {
		for j, to := range eps {
			for k := 0; k < count && j != i; k++ {
				s.ok(to.Recv(in, fabric.RecvOp{}))
				s.ok(from.Send(out, fabric.SendOp{To: peers[j]}))
			}
		}
		await(2*count*(n-1), s)
	}
	for _, ep := range eps {
		stats := ep.Stats()
		require.Equal(tb, n-1, stats.Links)
		shared += stats.Transport["shm.mapped-bytes"]
	}
	return shared / 2 // both ends of a link map its segment
}

func TestSharedMemoryOfAFullHost(t *testing.T) {
	shared := talkAllToAll(t, 64)
	t.Logf("%d MiB", shared>>20)
	require.Positive(t, shared)
	require.LessOrEqual(t, shared, uint64(256<<20))
}

// BenchmarkSharedMemory reports what 64 endpoints take that all talk to each other.
func BenchmarkSharedMemory(b *testing.B) {
	b.ReportMetric(float64(talkAllToAll(b, 64))/(1<<20), "MiB-shared")
	b.ReportMetric(0, "ns/op") // it is one measurement, and not of time
}
