package encrypt

import (
	"bytes"
	"math"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// connect runs a handshake, and returns the two sessions.
func connect(t testing.TB) (sessions [2]*Session) {
	var running sync.WaitGroup
	defer running.Wait()
	news := make(chan struct{}, 64)
	var sides [2]*Handshake
	for i := range sides {
		sides[i] = Start(Options{Dialer: i == 0, Buffers: new(Buffers), Running: &running, News: func() { news <- struct{}{} }})
	}
	for sessions[0] == nil || sessions[1] == nil {
		<-news
		for i, h := range sides {
			if sessions[i] == nil {
				step := h.Step()
				require.NoError(t, step.Err)
				if sessions[i] = step.Session; len(step.Send) > 0 {
					sides[1-i].Receive(step.Send)
				}
			}
		}
	}
	return sessions
}

// A medium takes as much as it has room for, and holds it until the test delivers it.
type medium struct {
	room  int
	queue []byte
}

func (m *medium) Outstanding() int { return len(m.queue) }

func (m *medium) Send(pieces [][]byte) int {
	n := min(len(pieces[0]), m.room)
	m.queue, m.room = append(m.queue, pieces[0][:n]...), m.room-n
	return n
}

type sink struct {
	got   []byte
	place []byte
}

func (s *sink) Place() []byte       { return s.place }
func (s *sink) Placed(n int)        { s.Receive(s.place[:n]) }
func (s *sink) Receive(data []byte) { s.got = append(s.got, data...) }

// Loss reports and Transmitted rest on this: what Send has taken, less what is
// outstanding, is exactly what the peer can read.
func TestCountsFollowTheRecords(t *testing.T) {
	for seed := range uint64(20) {
		rng, pair := rand.New(rand.NewPCG(seed, 0)), connect(t)
		size := func(bits int) int { return 1 + rng.IntN(1<<rng.IntN(bits+1)) }
		stream := make([]byte, 1<<20)
		_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(stream)
		var m medium
		var to sink
		pair[0].Attach(&m, nil)
		for taken, bits := 0, 9+int(seed%10); len(to.got) < len(stream); {
			var pieces [][]byte
			for rest := stream[taken:]; len(rest) > 0 && rng.IntN(4) > 0; rest = rest[len(pieces[len(pieces)-1]):] {
				pieces = append(pieces, rest[:min(len(rest), size(bits))])
			}
			m.room += size(bits)
			pair[0].Writable()
			taken += pair[0].Send(pieces)

			n := min(len(m.queue), size(bits+1))
			to.place = make([]byte, size(15))
			_, err := pair[1].Receive(m.queue[:n], &to)
			require.NoError(t, err)
			m.queue = m.queue[n:]
			require.Equal(t, min(len(to.got), taken), taken-pair[0].Outstanding())
		}
		require.True(t, bytes.Equal(stream, to.got))
		require.Less(t, len(pair[0].out.records), 4*firstTrim)
	}
}

type unsure struct{ medium }

func (*unsure) Outstanding() int { return math.MaxInt }

func TestMediumThatCannotTellCountsAll(t *testing.T) {
	s := connect(t)[0]
	s.Attach(&unsure{medium{room: math.MaxInt}}, nil)
	for range 4 * firstTrim {
		s.Send([][]byte{{1}})
	}
	require.Greater(t, s.Outstanding(), 1<<30)
	require.LessOrEqual(t, len(s.out.records), 2*firstTrim)
}

func TestBindingIsOfOneSession(t *testing.T) {
	first, second := connect(t), connect(t)
	require.Equal(t, first[0].Peer.Binding, first[1].Peer.Binding)
	require.NotEqual(t, first[0].Peer.Binding, second[0].Peer.Binding)
}

func FuzzReceive(f *testing.F) {
	f.Add([]byte("\x17\x03\x03\x00\x00"), []byte("WEFT"))
	f.Add([]byte("\x17\x03"), []byte("\x03\xff\xffx"))
	f.Add([]byte("\x14\x03\x03\x00\x01\x01"), []byte("\x15\x03\x03\x00\x02\x01\x00"))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		s, to := connect(t)[1], new(sink)
		s.Attach(new(medium), nil)
		if _, err := s.Receive(first, to); err == nil {
			_, _ = s.Receive(second, to)
		}
		require.Empty(t, to.got)
	})
}
