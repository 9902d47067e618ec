//go:build verbs && cgo

package verbs

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func (n *node) add(region fabric.Region, offset, operand uint64, old []uint64) error {
	return n.Atomic(fabric.Bytes([]uint64{operand}), fabric.AtomicOp{
		Peer: n.peer, Region: region.Handle(), Offset: offset, Kind: fabric.AtomicAdd, Type: fabric.Uint64, Result: fabric.Bytes(old),
	})
}

var least = setup{Config: Config{ReceiveBuffers: 1}, endpoint: fabric.EndpointConfig{Depth: 1, Window: 1}}

// depths runs a test with the default queues, and with the least.
func depths(t *testing.T, test func(*testing.T, setup)) {
	t.Run("default", func(t *testing.T) { test(t, setup{}) })
	t.Run("least", func(t *testing.T) { test(t, least) })
}

func TestAccessNeedsNoTargetCPU(t *testing.T) {
	a, b := introduce(setup{}.node(t), setup{manual: true}.node(t))
	connect(a, b)
	buf := make([]byte, 1<<20)
	op := fabric.RMAOp{Peer: a.peer, Region: b.region(buf, fabric.RemoteRead|fabric.RemoteWrite).Handle(), Offset: 3}
	for _, size := range []int{1, maxInline + 1, alwaysCopied, alwaysCopied + 1, len(buf) - 3} {
		out, in := pattern(size, size), make([]byte, size)
		a.must(a.Write(out, op))
		require.True(t, bytes.Equal(out, buf[3:][:size]))
		a.must(a.Read(in, op))
		require.True(t, bytes.Equal(out, in))
	}
	require.Equal(t, []int{5, 5}, []int{a.stat("writes"), a.stat("reads")})
	require.Equal(t, 15, a.stat("rdma_requests"), "a read follows each write")
}

// connect makes the link from a, which has automatic progress, to b, which need not.
func connect(a, b *node) {
	require.NoError(a.t, b.Recv(nil, fabric.RecvOp{}))
	require.NoError(a.t, a.Send(nil, fabric.SendOp{To: a.peer}))
	require.NoError(a.t, b.next().Err)
	require.NoError(a.t, a.next().Err)
}

func TestSplitAtLargestTransfer(t *testing.T) {
	depths(t, func(t *testing.T, s setup) {
		const limit, size = 1000, 200_001
		s.MaxTransfer = limit
		a, b := s.pair(t)
		out, in := pattern(size, 1), make([]byte, size)
		carry(a, b, out, in)
		require.Equal(t, size/limit+1, b.stat("rdma_requests"))

		// The pieces of the two sides end in different places.
		clear(in)
		require.NoError(t, b.Recv(in[:7], fabric.RecvOp{Rest: [][]byte{in[7:50_000], in[50_000:]}}))
		a.must(a.Send(out[:1500], fabric.SendOp{To: a.peer, Rest: [][]byte{out[1500:100_003], out[100_003:]}}))
		require.NoError(t, b.next().Err)
		require.True(t, bytes.Equal(out, in))
		require.Equal(t, 2, b.stat("pulls"))

		buf := make([]byte, size)
		op := fabric.RMAOp{Peer: a.peer, Region: b.region(buf, fabric.RemoteRead|fabric.RemoteWrite).Handle()}
		for _, n := range []int{2500, size} {
			a.must(a.Write(fill(out[:n], n), op))
			a.must(a.Read(in[:n], op))
			require.True(t, bytes.Equal(out[:n], buf[:n]) && bytes.Equal(out[:n], in[:n]))
		}
		require.Zero(t, a.stat("declined"))
	})
}

func TestRightsComeFromTheLatestRegistration(t *testing.T) {
	a, b := setup{}.pair(t)
	buf, out, in := make([]byte, large), pattern(large, 1), make([]byte, large)
	require.NoError(t, b.region(buf, 0).Close())
	r := b.region(buf, fabric.RemoteRead|fabric.RemoteWrite)
	a.must(a.Write(out, fabric.RMAOp{Peer: a.peer, Region: r.Handle()}))
	require.NoError(t, r.Close())

	r = b.region(buf, fabric.RemoteRead)
	op := fabric.RMAOp{Peer: a.peer, Region: r.Handle()}
	a.must(a.Read(in, op))
	require.ErrorIs(t, a.result(a.Write(pattern(large, 2), op)), fabric.ErrAccess)
	require.ErrorIs(t, a.result(a.add(r, 0, 1, nil)), fabric.ErrAccess)
	require.True(t, bytes.Equal(out, in) && bytes.Equal(out, buf))
	require.Zero(t, a.stat("repairs"), "what can be checked is not posted")
}

func TestClosedRegionIsRevoked(t *testing.T) {
	a, b := setup{}.pair(t)
	buf, in := fabric.Bytes(make([]uint64, 512)), make([]byte, 4096)
	const all = fabric.RemoteRead | fabric.RemoteWrite | fabric.RemoteDeviceAtomic
	r := b.region(buf, all)
	op := fabric.RMAOp{Peer: a.peer, Region: r.Handle()}
	a.must(a.Write(pattern(4096, 1), op))
	require.NoError(t, r.Close())
	marker := slices.Clone(fill(buf, 2))

	require.ErrorIs(t, a.result(a.Write(pattern(4096, 3), op)), fabric.ErrBadKey)
	require.ErrorIs(t, a.result(a.Read(in, op)), fabric.ErrBadKey)
	require.ErrorIs(t, a.result(a.Atomic(make([]byte, 8), fabric.AtomicOp{Peer: a.peer, Region: op.Region, Kind: fabric.AtomicAdd, Type: fabric.Uint64})), fabric.ErrBadKey)
	require.Equal(t, marker, buf)
	require.Equal(t, make([]byte, 4096), in)
	require.Equal(t, 3, a.stat("repairs"))

	a.must(a.Read(in, fabric.RMAOp{Peer: a.peer, Region: b.region(buf, all).Handle()}))
	require.Equal(t, marker, in)
	require.Equal(t, 1, a.stat("reads"))
}

// Both sides break their lanes again and again, amid atomics that must each run once.
func TestRevokedKeyHarmsNothingElse(t *testing.T) {
	depths(t, func(t *testing.T, s setup) {
		const each, bad = 60, 1
		a, b := s.pair(t)
		connect(a, b)
		type side struct {
			*node
			counter, old []uint64
			written      []byte
			live         fabric.Region
			revoked      fabric.Handle
		}
		sides := [2]side{{node: a}, {node: b}}
		for i := range sides {
			s, other := &sides[i], sides[1-i].node
			words := make([]uint64, 1+each)
			s.counter, s.written, s.old = words[:1], fabric.Bytes(words[1:]), make([]uint64, each)
			s.live = other.region(fabric.Bytes(words), fabric.RemoteWrite|fabric.RemoteDeviceAtomic)
			gone := other.region(make([]byte, large), fabric.RemoteRead|fabric.RemoteWrite|fabric.RemoteDeviceAtomic)
			s.revoked = gone.Handle()
			require.NoError(t, gone.Close())
		}
		out := pattern(8*each, 1)
		for i := range each {
			for _, s := range sides {
				require.NoError(t, s.add(s.live, 0, 1, s.old[i:i+1]))
				require.NoError(t, s.Write(out[8*i:][:8], fabric.RMAOp{Peer: s.peer, Region: s.live.Handle(), Offset: uint64(8 + 8*i)}))
				switch op := (fabric.RMAOp{Peer: s.peer, Region: s.revoked, Context: bad}); i % 12 {
				case 0:
					require.NoError(t, s.Write(make([]byte, large), op))
				case 4:
					require.NoError(t, s.Read(make([]byte, 8), op))
				case 8:
					require.NoError(t, s.Atomic(make([]byte, 8), fabric.AtomicOp{Peer: s.peer, Region: s.revoked, Context: bad, Kind: fabric.AtomicAdd, Type: fabric.Uint64}))
				}
			}
		}
		for _, s := range sides {
			for range 2*each + each/4 {
				if c := s.next(); c.Context == bad {
					require.ErrorIs(t, c.Err, fabric.ErrBadKey)
				} else {
					require.NoError(t, c.Err)
				}
			}
			require.EqualValues(t, each, s.counter[0])
			slices.Sort(s.old)
			require.Len(t, slices.Compact(s.old), each)
			require.Equal(t, out, s.written)
			require.GreaterOrEqual(t, s.stat("repairs"), each/12)
			require.Zero(t, s.Stats().LinksLost)
		}
		carry(a, b, pattern(large, 2), make([]byte, large))
	})
}

func TestDeviceAtomics(t *testing.T) {
	a, b := setup{}.pair(t)
	words, old := []uint64{1, 40}, []uint64{0}
	r := b.region(fabric.Bytes(words), fabric.RemoteDeviceAtomic)
	a.must(a.add(r, 8, 2, old))
	require.EqualValues(t, 40, old[0])
	op := fabric.AtomicOp{Peer: a.peer, Region: r.Handle(), Offset: 8, Kind: fabric.AtomicCompareSwap, Type: fabric.Uint64, Result: fabric.Bytes(old)}
	for _, c := range []struct{ compare, want uint64 }{{41, 42}, {42, 7}} {
		op.Compare = fabric.Bytes([]uint64{c.compare})
		a.must(a.Atomic(fabric.Bytes([]uint64{7}), op))
		require.Equal(t, []uint64{42, 1, c.want}, []uint64{old[0], words[0], words[1]})
	}
	require.Equal(t, 3, a.stat("atomics"))

	op.Kind, op.Compare = fabric.AtomicXor, nil
	err := a.Atomic(fabric.Bytes([]uint64{1}), op)
	if err == nil {
		err = a.next().Err
	}
	require.Error(t, err)
	require.Equal(t, []uint64{1, 7}, words)
}
