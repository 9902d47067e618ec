package memory

import (
	"crypto/rand"
	"math"
	"math/big"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/seeded"
	"github.com/weft-fabric/weft/util/engine/internal/wire"
)

func randomBytes(b []byte) { _, _ = rand.Read(b) } // it never fails

func TestRightsAndBounds(t *testing.T) {
	rights := rapid.SampledFrom([]fabric.Access{fabric.RemoteRead, fabric.RemoteWrite, fabric.RemoteAtomic, fabric.RemoteDeviceAtomic})
	offsets := []uint64{0, 1, 7, 8, 9, 1 << 63, math.MaxUint64 - 7, math.MaxUint64}
	lengths := []int{0, 1, 7, 8, 9, math.MaxInt, -1}
	seeded.Check(t, func(t *rapid.T) {
		has, needs := rights.Draw(t, "has"), [2]fabric.Access{rights.Draw(t, "needs"), rights.Draw(t, "or")}
		r := Region[int]{Buf: []byte("0123456789abcdef")[:rapid.IntRange(0, 10).Draw(t, "size")], Access: has}
		for _, offset := range offsets {
			for _, length := range lengths {
				got, status := r.Slice(offset, length, needs[0]|needs[1])
				end := new(big.Int).Add(new(big.Int).SetUint64(offset), big.NewInt(int64(length)))
				want, wantStatus := []byte(nil), wire.OK
				switch {
				case has != needs[0] && has != needs[1]:
					wantStatus = wire.NoRight
				case length < 0 || end.Cmp(big.NewInt(int64(len(r.Buf)))) > 0:
					wantStatus = wire.OutOfRange
				default:
					want = r.Buf[offset:end.Int64()]
				}
				require.Equal(t, wantStatus, status)
				require.Equal(t, want, got)
			}
		}
	})
}

func TestTable(t *testing.T) {
	type entry struct {
		region  *Region[int]
		pins    int
		revoked bool
	}
	scopes := rapid.SampledFrom([]Scope{Everywhere, 1, 2})
	seeded.Check(t, func(t *rapid.T) {
		var table Table[int]
		var all []*entry
		add := func(t *rapid.T) {
			e := &entry{region: &Region[int]{Scope: scopes.Draw(t, "scope")}}
			table.Add(e.region, randomBytes)
			all = append(all, e)
		}
		pick := func(t *rapid.T) *entry { return all[rapid.IntRange(0, len(all)-1).Draw(t, "region")] }
		add(t)
		t.Repeat(map[string]func(*rapid.T){
			"add": add,
			"pin": func(t *rapid.T) {
				e, scope := pick(t), Scope(rapid.IntRange(1, 3).Draw(t, "endpoint"))
				var want *Region[int]
				if !e.revoked && (e.region.Scope == scope || e.region.Scope == Everywhere) {
					want = e.region
					e.pins++
				}
				require.True(t, want == table.Pin(e.region.Key(), scope))
				require.Nil(t, table.Pin(e.region.Key()+1, scope))
			},
			"unpin": func(t *rapid.T) {
				if e := pick(t); e.pins > 0 {
					e.pins--
					e.region.Unpin()
				}
			},
			"remove": func(t *rapid.T) {
				e := pick(t)
				require.Equal(t, !e.revoked, table.Remove(e.region))
				e.revoked = true
			},
			"": func(t *rapid.T) {
				for _, e := range all {
					require.Equal(t, e.pins > 0, e.region.Pinned())
				}
			},
		})
	})
}

func TestKeysAreNeverZeroOrShared(t *testing.T) {
	draws := []uint64{0, 5, 5, 0, 6, 5}
	random := func(b []byte) {
		le.PutUint64(b, draws[0])
		draws = draws[1:]
	}
	var table Table[int]
	var a, b, c Region[int]
	table.Add(&a, random)
	table.Add(&b, random)
	require.True(t, table.Remove(&a))
	table.Add(&c, random)
	require.Equal(t, []uint64{5, 6, 5}, []uint64{a.Key(), b.Key(), c.Key()})
	require.False(t, table.Remove(&a), "a second removal takes the key's new owner")
	require.Same(t, &c, table.Pin(5, 1))
}

// The race detector sees any access that outlasts a revocation.
func TestRevocationIsFinal(t *testing.T) {
	var table Table[int]
	for range 200 {
		r := &Region[int]{}
		table.Add(r, randomBytes)
		var peer sync.WaitGroup
		peer.Add(1)
		go func() {
			defer peer.Done()
			for table.Pin(r.Key(), 1) != nil {
				r.Info++
				r.Unpin()
				runtime.Gosched()
			}
		}()
		runtime.Gosched()
		require.True(t, table.Remove(r))
		for r.Pinned() {
			runtime.Gosched()
		}
		last := r.Info
		peer.Wait()
		require.Equal(t, last, r.Info)
	}
}

func TestTableGivesMemoryBack(t *testing.T) {
	heap := func() int {
		var s runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&s)
		return int(s.HeapAlloc)
	}
	var table Table[int]
	regions := make([]Region[int], 100_000)
	before := heap()
	for i := range regions {
		table.Add(&regions[i], randomBytes)
	}
	for i := 1; i < len(regions); i++ {
		require.True(t, table.Remove(&regions[i]))
	}
	require.Less(t, heap()-before, 512<<10)
	require.Same(t, &regions[0], table.Pin(regions[0].Key(), 1))
}
