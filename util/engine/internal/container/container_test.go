package container

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/internal/seeded"
)

type item struct {
	id   int
	node Node[item]
}

func newItem(id int) *item {
	v := &item{id: id}
	v.node.Owner = v
	return v
}

// takeAny removes one element of a model, or skips the action if there is none.
func takeAny[T any](t *rapid.T, model *[]T) T {
	if len(*model) == 0 {
		t.Skip("empty")
	}
	i := rapid.IntRange(0, len(*model)-1).Draw(t, "index")
	v := (*model)[i]
	*model = slices.Delete(*model, i, i+1)
	return v
}

func TestList(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var list List[item]
		var model []*item
		t.Repeat(map[string]func(*rapid.T){
			"push": func(*rapid.T) {
				model = append(model, newItem(len(model)))
				list.Push(&model[len(model)-1].node)
			},
			"push front": func(*rapid.T) {
				model = slices.Insert(model, 0, newItem(len(model)))
				list.PushFront(&model[0].node)
			},
			"remove": func(t *rapid.T) {
				v := takeAny(t, &model)
				list.Remove(&v.node)
				require.True(t, v.node == Node[item]{Owner: v}, "it keeps its neighbours")
			},
			"remove in a loop": func(t *rapid.T) {
				doomed := func(v *item) bool { return v.id%3 == 0 }
				loop := list.All()
				if rapid.Bool().Draw(t, "backward") {
					loop = list.Backward()
				}
				for v := range loop {
					if doomed(v) {
						list.Remove(&v.node)
					}
				}
				model = slices.DeleteFunc(model, doomed)
			},
			"": func(t *rapid.T) {
				backward := slices.Collect(list.Backward())
				slices.Reverse(backward)
				require.True(t, slices.Equal(model, slices.Collect(list.All())))
				require.True(t, slices.Equal(model, backward))
				require.Equal(t, len(model) == 0, list.Empty())
				var first, last *item
				if len(model) > 0 {
					first, last = model[0], model[len(model)-1]
				}
				require.True(t, first == list.First() && last == list.Last())
			},
		})
	})
}

func TestQueue(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var queue Queue[int]
		var oldest, next int
		t.Repeat(map[string]func(*rapid.T){
			"push": func(t *rapid.T) {
				for range rapid.IntRange(1, 40).Draw(t, "n") {
					*queue.Push() = next
					next++
				}
			},
			"drop": func(t *rapid.T) {
				n := rapid.IntRange(0, next-oldest).Draw(t, "n")
				queue.Drop(n)
				oldest += n
			},
			"": func(t *rapid.T) {
				require.Equal(t, next-oldest, queue.Len())
				for i := range queue.Len() {
					require.True(t, *queue.At(i) == oldest+i)
				}
			},
		})
	})
}

func TestTable(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		table := Table[item]{serial: rapid.SampledFrom([]uint32{0, math.MaxUint32 - 3}).Draw(t, "serial")}
		model := map[uint64]*item{0: nil} // a stale id stays, with nil
		var live []uint64
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				v := new(item)
				id := table.Add(v)
				require.NotContains(t, model, id)
				model[id], live = v, append(live, id)
			},
			"remove": func(t *rapid.T) {
				id := takeAny(t, &live)
				table.Remove(id)
				model[id] = nil
			},
			"": func(t *rapid.T) {
				require.Equal(t, len(live), table.Len())
				madeUp := rapid.Uint64().Draw(t, "id")
				require.True(t, table.Find(madeUp) == model[madeUp])
				for id, v := range model {
					require.True(t, table.Find(id) == v)
				}
			},
		})
	})
}

func TestGroups(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		const keys = 4
		var groups Groups[int, item]
		var model []*item
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				v := newItem(rapid.IntRange(0, keys-1).Draw(t, "key"))
				groups.Add(v.id, &v.node)
				model = append(model, v)
			},
			"remove": func(t *rapid.T) {
				v := takeAny(t, &model)
				groups.Remove(v.id, &v.node)
			},
			"": func(t *rapid.T) {
				for key := range keys {
					want := slices.DeleteFunc(slices.Clone(model), func(v *item) bool { return v.id != key })
					require.True(t, slices.Equal(want, groups.Append(nil, key)))
					require.True(t, append(want, nil)[0] == groups.First(key))
				}
			},
		})
	})
}

func TestBuffersNeverOverlap(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		var pool Buffers
		var held [][]byte
		var mark byte
		t.Repeat(map[string]func(*rapid.T){
			"get": func(t *rapid.T) {
				n := rapid.IntRange(0, 600).Draw(t, "n")
				b := pool.Get(n)
				require.Len(t, b, n)
				require.Equal(t, BufferSize(n), cap(b))
				mark++
				b = b[:cap(b)]
				for i := range b {
					b[i] = mark
				}
				held = append(held, b)
			},
			"put": func(t *rapid.T) { pool.Put(takeAny(t, &held)[:1]) },
			"": func(t *rapid.T) {
				seen := map[byte]bool{}
				for _, b := range held {
					require.False(t, seen[b[0]] || slices.Min(b) != slices.Max(b))
					seen[b[0]] = true
				}
				require.Equal(t, freeBytes(&pool), pool.kept)
			},
		})
	})
}

func freeBytes(p *Buffers) (sum int) {
	for _, free := range p.free {
		for _, b := range free {
			sum += cap(b)
		}
	}
	return sum
}

func floodBuffers(p *Buffers, size int) {
	held := make([][]byte, 2*keptBytes/size)
	for i := range held {
		held[i] = p.Get(size)
	}
	for _, b := range held {
		p.Put(b)
	}
}

func TestBufferSize(t *testing.T) {
	for n, want := range map[int]int{0: 64, 64: 64, 65: 128, 4096: 4096, 4097: 8192} {
		require.Equal(t, want, BufferSize(n))
	}
}

// A pool that is full of one size must make room for those that are used afterwards.
func TestBuffersFollowTheSizesInUse(t *testing.T) {
	var pool Buffers
	floodBuffers(&pool, 4096)
	use := func() {
		small, large := pool.Get(8), pool.Get(32<<10)
		pool.Put(small)
		pool.Put(large)
	}
	use()
	require.Zero(t, testing.AllocsPerRun(10, use))
	require.Equal(t, freeBytes(&pool), pool.kept)
	require.LessOrEqual(t, pool.kept, keptBytes)
}

func TestMemoryIsGivenBack(t *testing.T) {
	const flood = 3 * Kept
	var (
		queue  Queue[int]
		table  Table[item]
		groups Groups[int, item]
		pool   Pool[item]
		items  []*item
		ids    []uint64
	)
	for i := range flood {
		v := newItem(i)
		queue.Push()
		groups.Add(i, &v.node)
		items, ids = append(items, v), append(ids, table.Add(v))
	}
	for i, v := range items {
		queue.Drop(1)
		groups.Remove(i, &v.node)
		table.Remove(ids[i])
		pool.Put(v)
	}
	require.Zero(t, cap(queue.cells))
	require.Zero(t, cap(table.slots)+cap(table.free))
	require.Nil(t, groups.lists)
	require.NotEqual(t, ids[0], table.Add(items[0]), "an old id is good again")
	for i := Kept - 1; i >= 0; i-- {
		require.Same(t, items[i], pool.Get())
	}
	require.Nil(t, pool.Get())

	var buffers Buffers
	for _, size := range []int{64, 4096, 1 << 20, 2 * keptBytes} {
		floodBuffers(&buffers, size)
		require.LessOrEqual(t, freeBytes(&buffers), keptBytes)
	}
}

func TestSteadyUseAllocatesNothing(t *testing.T) {
	var (
		list    List[item]
		queue   Queue[int]
		table   Table[item]
		groups  Groups[int, item]
		pool    Pool[item]
		buffers Buffers
	)
	pool.Put(newItem(0))
	require.Zero(t, testing.AllocsPerRun(100, func() {
		v := pool.Get()
		v.id++
		list.Push(&v.node)
		for v := range list.All() {
			list.Remove(&v.node)
		}
		groups.Add(v.id, &v.node)
		groups.Remove(v.id, &v.node)
		queue.Push()
		queue.Drop(1)
		table.Remove(table.Add(v))
		buffers.Put(buffers.Get(1000))
		buffers.Put(nil)
		pool.Put(v)
	}))
}
