package sendbuf

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/internal/seeded"
	"github.com/weft-fabric/weft/util/engine/internal/container"
)

// A model is a buffer beside the plain bytes that it should hold.
type model struct {
	t       *rapid.T
	random  *rand.ChaCha8
	pool    container.Buffers
	buffer  Buffer
	waiting []byte
	end     Position
	loans   []loan
}

type loan struct {
	piece []byte
	end   Position
}

func (m *model) fill(b []byte) {
	_, _ = m.random.Read(b) // it never fails
	m.waiting = append(m.waiting, b...)
	m.end += Position(len(b))
}

func (m *model) lend(n int) {
	piece := make([]byte, n)
	m.fill(piece)
	m.buffer.Lend(piece)
	m.loans = append(m.loans, loan{piece, m.end})
}

// send has a transport take what it chooses of an offer.
func (m *model) send(choose func(offered int) int) {
	pieces, length := m.buffer.Offer()
	require.LessOrEqual(m.t, len(pieces), MaxPieces)
	require.True(m.t, length == len(m.waiting) || len(pieces) == MaxPieces)
	require.True(m.t, bytes.Equal(m.waiting[:length], bytes.Join(pieces, nil)), "the bytes differ")
	for _, piece := range pieces {
		require.True(m.t, len(piece) > 0, "an empty piece")
	}
	n := choose(length)
	m.buffer.Taken(n)
	m.waiting = m.waiting[n:]
}

// check also overwrites all memory that the buffer has given up.
func (m *model) check(t *rapid.T) {
	for len(m.loans) > 0 && m.buffer.Sent(m.loans[0].end) {
		clear(m.loans[0].piece)
		m.loans = m.loans[1:]
	}
	var free [4][]byte
	for i := range free {
		free[i] = m.pool.Get(ChunkSize)
		clear(free[i])
	}
	for _, b := range free {
		m.pool.Put(b)
	}
	sent := m.end - Position(len(m.waiting))
	require.Equal(t, m.end, m.buffer.End())
	require.Equal(t, sent, m.buffer.Given())
	require.Equal(t, len(m.waiting), m.buffer.Len())
	require.True(t, m.buffer.Sent(sent) && !m.buffer.Sent(sent+1))
}

func TestBytesComeOutAsTheyWentIn(t *testing.T) {
	sizes := rapid.OneOf(rapid.IntRange(1, 100), rapid.IntRange(ChunkSize/3, ChunkSize))
	seeded.Check(t, func(t *rapid.T) {
		m := &model{t: t, random: rand.NewChaCha8([32]byte{})}
		m.buffer = New(&m.pool)
		part := func(offered int) int { return offered - rapid.IntRange(0, offered).Draw(m.t, "left") }
		drain := func(*rapid.T) {
			for len(m.waiting) > 0 {
				m.send(func(offered int) int { return offered })
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"reserve": func(t *rapid.T) { m.fill(m.buffer.Reserve(sizes.Draw(t, "n"))) },
			"nothing": func(*rapid.T) { m.fill(m.buffer.Reserve(0)) },
			"lend":    func(t *rapid.T) { m.lend(sizes.Draw(t, "n")) },
			"several chunks": func(t *rapid.T) {
				for range 3 {
					m.fill(m.buffer.Reserve(rapid.IntRange(ChunkSize/2, ChunkSize).Draw(t, "n")))
				}
			},
			"many frames": func(t *rapid.T) {
				for range rapid.SampledFrom([]int{3, MaxPieces / 2, MaxPieces + 1}).Draw(t, "frames") {
					m.fill(m.buffer.Reserve(32))
					m.lend(5)
				}
			},
			"send": func(*rapid.T) {
				if len(m.waiting) > 0 {
					m.send(part)
				}
			},
			"send all but the last byte of a piece": func(t *rapid.T) {
				if len(m.waiting) > 0 {
					pieces, _ := m.buffer.Offer()
					n := len(bytes.Join(pieces[:rapid.IntRange(1, len(pieces)).Draw(t, "pieces")], nil))
					m.send(func(int) int { return n - 1 })
				}
			},
			"drain": drain,
			"rest of a frame": func(t *rapid.T) {
				drain(t)
				size := sizes.Draw(t, "n")
				gone := rapid.IntRange(0, 32+size-1).Draw(t, "gone")
				m.buffer.Skip(gone)
				require.Equal(t, m.end+Position(gone), m.buffer.Given())
				m.fill(m.buffer.Reserve(32))
				m.lend(size)
				m.waiting = m.waiting[gone:]
				m.send(part)
			},
			"pass": func(t *rapid.T) {
				drain(t)
				n := sizes.Draw(t, "n")
				m.buffer.Pass(n)
				m.end += Position(n)
			},
			"copy lent": func(*rapid.T) {
				m.buffer.CopyLent()
				for _, l := range m.loans {
					clear(l.piece)
				}
			},
			"release": func(t *rapid.T) {
				m.buffer.Release()
				require.True(t, len(m.waiting) > 0 || m.buffer.Idle())
			},
			"": m.check,
		})
		drain(t)
		m.check(t)
	})
}

func TestMemoryStaysBounded(t *testing.T) {
	b, payload := New(new(container.Buffers)), make([]byte, 100)
	frame := func() {
		b.Reserve(100)
		b.Lend(payload)
	}
	frame()
	for range 20 * MaxPieces { // a buffer that is never empty
		frame()
		b.Offer()
		b.Taken(200)
	}
	require.LessOrEqual(t, cap(b.pieces), 2*MaxPieces)
	require.LessOrEqual(t, len(b.chunks), 2)

	for range 5 * MaxPieces {
		frame()
	}
	drain := func() {
		for b.Len() > 0 {
			_, n := b.Offer()
			b.Taken(n)
		}
		b.Release()
	}
	drain()
	require.True(t, b.Idle())
	require.LessOrEqual(t, cap(b.pieces), MaxPieces)
	require.Zero(t, testing.AllocsPerRun(10, func() {
		frame()
		drain()
	}))
}

func TestLentBytesAreCopiedOnce(t *testing.T) {
	b := New(new(container.Buffers))
	b.Lend(make([]byte, 100))
	b.CopyLent()
	before, _ := b.Offer()
	first := &before[0][0]
	b.Reserve(32)
	b.Lend(make([]byte, 100))
	b.CopyLent()
	after, _ := b.Offer()
	require.Same(t, first, &after[0][0])
}

func TestBurst(t *testing.T) {
	var now time.Duration
	reads := 0
	clock := func() time.Duration {
		reads++
		return now
	}

	costly := NewBurst(true, clock)
	require.False(t, costly.Follows(0), "the first send is alone")
	costly.Sent(1)
	now += burstGap - 1
	require.True(t, costly.Follows(1))
	require.False(t, costly.Follows(2), "a poll ends a burst")
	now++
	require.False(t, costly.Follows(1), "so does a pause")
	require.True(t, costly.Costly() && costly.Enough(CostlyBurst) && !costly.Enough(CostlyBurst-1))

	cheap := NewBurst(false, clock)
	reads = 0
	cheap.Sent(1)
	require.False(t, cheap.Follows(2))
	require.Zero(t, reads, "a lone send reads no clock")
	require.False(t, cheap.Follows(1), "the second send starts the clock")
	require.True(t, cheap.Follows(1))
	now += burstGap
	require.False(t, cheap.Follows(1))
	require.True(t, !cheap.Costly() && cheap.Enough(memoryBurst) && !cheap.Enough(memoryBurst-1))
}
