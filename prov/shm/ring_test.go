package shm

import (
	"bytes"
	"cmp"
	"context"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// smallestRing returns the two ends of one ring, a little before their positions wrap.
func smallestRing() (writer, reader ring, mem []byte) {
	g := geometryFor(fabric.EndpointConfig{})
	mem = fabric.Bytes(make([]uint64, g.size()/8))
	r := g.ring(mem, 0)
	r.slotPos, r.dataPos = math.MaxUint32-uint32(4*g.slots)+1, math.MaxUint32-uint32(g.data)+1
	for range r.slots { // one lap, as if all before had been read
		r.publish(r.slot(), 1, 0)
	}
	r.slotSeen, r.dataSeen = r.slotPos, r.dataPos
	r.consumed.Store(uint64(r.slotPos)<<32 | uint64(r.dataPos))
	return r, r, mem
}

// packedOneToFour is the packed header of the words 1, 2, 3 and 4.
var packedOneToFour = le.AppendUint64(le.AppendUint64(le.AppendUint64(nil, 1|4<<32), 2), 3)

// nextRecord returns the two parts of a record of either kind.
func nextRecord(r *ring) (inline, data []byte, err error) {
	if s, size := r.nextPacked(); s != nil {
		return s.inline[:packedHeader], s.inline[packedHeader:][:size], nil
	}
	inline, data, err = r.next()
	r.prefetchNext()
	return inline, data, err
}

// FuzzRing runs a script of writes, reads and scribbles, four bytes each. Until
// the first scribble the stream is exact; after it, nothing may panic.
func FuzzRing(f *testing.F) {
	for seed := range uint64(32) {
		script := testenv.Pattern(seed, 1200)
		for i := 0; i < len(script)*int(seed)/31; i += 4 {
			script[i] = script[i+3] % 3
		}
		f.Add(script)
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		end, reader, mem := smallestRing()
		sender := &link{out: end, fd: -1, port: new(port)}
		writer := &sender.out
		var unread []byte
		honest := true
		for ; len(script) >= 4; script = script[4:] {
			a, b := int(script[1]), int(le.Uint16(script[2:]))
			switch script[0] % 7 {
			case 0, 1:
				if a%4 == 0 {
					payload := testenv.Pattern(uint64(len(script)), b%(inlineSize-packedHeader+1))
					if sender.SendFrame(1, 2, 3, 4, payload) {
						unread = append(append(unread, packedOneToFour...), payload...)
					}
					continue
				}
				out := testenv.Pattern(uint64(len(script)), 2+a+b>>(a%16))
				n, err := writer.write(&source{out[:1+a], [][]byte{out[1+a:]}})
				require.True(t, !honest || err == nil && (n > 0 || len(unread) > 0), "an empty ring took nothing: %v", err)
				unread = append(unread, out[:n]...)
			case 2:
				if reader.quiet() {
					require.True(t, !honest || len(unread) == 0, "a record is lost")
					continue
				}
				inline, data, err := nextRecord(&reader)
				if honest {
					require.NoError(t, err)
					record := append(bytes.Clone(inline), data...)
					require.True(t, bytes.HasPrefix(unread, record))
					unread = unread[len(record):]
				}
				reader.release()
			case 3:
				mem[b%len(mem)], honest = byte(a), false
			case 4:
				reader.slot().head.Store(uint64(reader.slotPos+1)<<32 | uint64(b)<<8 | uint64(a))
				honest = false
			case 5:
				writer.consumed.Add(uint64(int8(a))<<32 + uint64(int16(b)))
				honest = false
			case 6:
				reader.slot().head.Store(uint64(reader.slotPos+1)<<32 | packed | uint64(b>>(a%17))<<8 | uint64(a))
				honest = false
			}
		}
	})
}

func TestScribblerLosesOnlyItsLink(t *testing.T) {
	nextHead := func(l *link, low uint64) { l.out.slot().head.Store(uint64(l.out.slotPos+1)<<32 | low) }
	for name, scribble := range map[string]func(*link){
		"all ones":         func(l *link) { copy(l.mem, bytes.Repeat([]byte{0xff}, len(l.mem))) },
		"noise":            func(l *link) { copy(l.mem, testenv.Pattern(5, len(l.mem))) },
		"empty record":     func(l *link) { nextHead(l, 0) },
		"long slot":        func(l *link) { nextHead(l, 0xff) },
		"long data":        func(l *link) { nextHead(l, 0xffffff<<8) },
		"long packed":      func(l *link) { nextHead(l, packed|(inlineSize-packedHeader+1)) },
		"packed with data": func(l *link) { nextHead(l, packed|lineSize<<8|8) },
		"packed junk":      func(l *link) { l.SendFrame(0xee, 0, 0, 0, nil) },
		"packed too early": func(l *link) { l.out.slot().head.Store(12345<<32 | packed) },
		"wrong number":     func(l *link) { l.out.slot().head.Store(12345<<32 | 8) },
		"junk frame":       func(l *link) { l.Send([][]byte{bytes.Repeat([]byte{0xee}, 100)}) },
		"consumed":         func(l *link) { l.in.consumed.Store(1 << 63) },
	} {
		t.Run(name, func(t *testing.T) {
			s := new(spy)
			scribbler, victim, bystander := s.open(t, manual), testenv.Open(t, Provider(), manual), testenv.Open(t, Provider(), manual)
			toVictim, toScribbler := connect(scribbler, victim)
			toBystander, back := connect(victim, bystander)
			victim.Others = []*testenv.Node{bystander}
			waiting := bystander.StartRecv(back, 7, nil)

			scribble(s.port.links[0].value)
			recv := victim.StartRecv(toScribbler, 1, nil)
			for i := 0; i < 4096 && victim.Link(toScribbler).State == fabric.LinkUp; i++ { // until it looks for room
				victim.StartSend(toScribbler, 2, nil)
			}
			err := victim.Await(recv).Err
			require.ErrorIs(t, err, fabric.ErrPeerLost)
			require.ErrorIs(t, err, fabric.ErrProtocol)

			pass(t, bystander, victim, back, mib)
			victim.Finish(victim.StartSend(toBystander, 7, nil))
			bystander.Finish(waiting)
			require.EqualValues(t, 1, victim.Stats().LinksLost)

			require.Error(t, awaitLoss(t, scribbler, toVictim))
			victim.Others = append(victim.Others, scribbler)
			pass(t, scribbler, victim, toVictim, 100)
		})
	}
}

// TestNumberedMessagesThroughTheSmallestRing takes its count from TEST_MESSAGES,
// for a long run such as 10000000.
func TestNumberedMessagesThroughTheSmallestRing(t *testing.T) {
	count, err := strconv.ParseUint(cmp.Or(os.Getenv("TEST_MESSAGES"), "20000"), 10, 64)
	require.NoError(t, err, "TEST_MESSAGES")
	const largest, batch = 1 << 14, 16
	random, pool := rand.New(rand.NewPCG(1, 1)), testenv.Pattern(9, 2*largest)
	next := func() []byte { return pool[random.IntN(largest):][:random.IntN(largest>>random.IntN(14))] }
	cfg := testenv.NodeConfig{
		CQ:       fabric.CQConfig{ManualProgress: true, SingleGoroutine: true},
		Endpoint: fabric.EndpointConfig{Window: 1, Depth: 1},
	}
	// run posts all the operations, a batch at a time, and checks each completion.
	run := func(n *testenv.Node, post func(i uint64) error, check func(fabric.Completion)) {
		var completions [batch]fabric.Completion
		for first := uint64(0); first < count; first += batch {
			ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
			left := min(batch, count-first)
			for i := range left {
				require.NoError(t, post(first+i))
			}
			for left > 0 {
				got, err := n.CQ.Wait(ctx, completions[:])
				require.NoError(t, err, "after message %d", first)
				for _, c := range completions[:got] {
					require.NoError(t, c.Err)
					check(c)
				}
				left -= uint64(got)
			}
			cancel()
		}
	}

	if testenv.Role(t, "sender", func(parent *testenv.Pipe) {
		n := testenv.Open(t, Provider(), cfg)
		to := n.Insert(testenv.Hear[fabric.Name](parent))
		run(n, func(i uint64) error {
			b := next()
			return n.Send(b, fabric.SendOp{To: to, Tag: i, Data: uint64(crc32.ChecksumIEEE(b))})
		}, func(fabric.Completion) {})
	}) {
		return
	}
	n := testenv.Open(t, Provider(), cfg)
	testenv.Start(t, "sender").Say(n.Name())
	var in [batch][largest]byte
	var sizes [batch]int
	run(n, func(i uint64) error {
		sizes[i%batch] = len(next())
		return n.Recv(in[i%batch][:], fabric.RecvOp{Ignore: math.MaxUint64, Context: i})
	}, func(c fabric.Completion) {
		if i := c.Context % batch; c.Tag != c.Context || c.Len != sizes[i] || c.Data != uint64(crc32.ChecksumIEEE(in[i][:c.Len])) {
			t.Fatalf("message %d of %d bytes is torn or stale: %+v", c.Context, sizes[i], c)
		}
	})
}
