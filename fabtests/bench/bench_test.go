package bench

import (
	"context"
	"sync"
	"testing"
	"time"
	"unsafe" // to see a buffer's address

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/sockets"
)

// open opens a node. It sleeps while it waits, since both nodes share this
// process; the tests of cmd/weft poll.
func open(t *testing.T, dropped func(error)) *Node {
	return openWith(t, Config{Blocking: true, Dropped: dropped})
}

func openWith(t *testing.T, cfg Config) *Node {
	info, err := fabric.Query(sockets.Provider(), fabric.Hints{Config: fabric.DomainConfig{Interface: "lo"}})
	require.NoError(t, err)
	n, err := Open(info, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = n.Close() }) // the test may have closed it
	return n
}

func serve(t *testing.T, n *Node) fabric.Name {
	name := n.Name()
	var served sync.WaitGroup
	served.Go(func() { assert.ErrorIs(t, n.Serve(t.Context()), context.Canceled) })
	t.Cleanup(served.Wait)
	return name
}

func brief(test Test, size int) Case { return Case{Test: test, Size: size, Time: time.Millisecond} }

func TestEveryTestAtAwkwardSizes(t *testing.T) {
	server := serve(t, open(t, func(err error) { t.Error(err) }))
	client := open(t, nil)
	for _, test := range Tests() {
		for _, size := range []int{0, 8, client.injectSize + 8, 70008} {
			r, err := client.Measure(t.Context(), server, brief(test, size))
			require.NoError(t, err)
			assert.Positive(t, r.Ops)
			assert.Equal(t, size > 0 || r.Unit != "MB/s", r.Value > 0, "%s of %d: %v", test, size, r.Value)
		}
	}
}

func TestEveryTestOverAConnection(t *testing.T) {
	cfg := Config{Blocking: true, Connected: true, Dropped: func(err error) { t.Error(err) }}
	server, client := serve(t, openWith(t, cfg)), openWith(t, cfg)
	for _, test := range Tests() {
		r, err := client.Measure(t.Context(), server, brief(test, 8))
		require.NoError(t, err)
		assert.Positive(t, r.Value, test)
	}
	assert.EqualValues(t, 1, client.ep.Stats().LinksMade)
	_, err := open(t, nil).Measure(t.Context(), server, brief(Latency, 8))
	assert.ErrorContains(t, err, "only by Connect")
}

func TestUnitsAndAlignment(t *testing.T) {
	assert.InDelta(t, 2, microseconds.of(2e-6, 1000), 1e-9)
	assert.InDelta(t, 0.5, millionMessages.of(2e-6, 1000), 1e-9)
	assert.InDelta(t, 500, megabytes.of(2e-6, 1000), 1e-9)
	for _, n := range []int{1, 777, 70001} {
		assert.Zero(t, uintptr(unsafe.Pointer(&aligned[byte](n)[0]))%pageSize)
		assert.Zero(t, uintptr(unsafe.Pointer(&aligned[float64](n)[0]))%pageSize)
	}
}

// meddler is an endpoint that does something with the buffer of each post of payload.
type meddler struct {
	fabric.Endpoint
	meddle func(buf []byte) []byte
}

const payloadSize = 1000

func (m meddler) with(buf []byte) []byte {
	if len(buf) != payloadSize {
		return buf
	}
	return m.meddle(buf)
}

func (m meddler) Send(b []byte, op fabric.SendOp) error { return m.Endpoint.Send(m.with(b), op) }
func (m meddler) Read(b []byte, op fabric.RMAOp) error  { return m.Endpoint.Read(m.with(b), op) }
func (m meddler) Write(b []byte, op fabric.RMAOp) error { return m.Endpoint.Write(m.with(b), op) }

func TestAMissingByteFailsTheMeasurement(t *testing.T) {
	server := serve(t, open(t, nil))
	for _, test := range []Test{Latency, Rate, Bandwidth, Put, Get} {
		client := open(t, nil)
		client.ep = meddler{client.ep, func(buf []byte) []byte { return buf[:payloadSize-1] }}
		_, err := client.Measure(t.Context(), server, brief(test, payloadSize))
		assert.ErrorContains(t, err, "payload check failed: byte 999 of 1000", test)
	}
}

func TestCollectivesCheckTheirResult(t *testing.T) {
	l := open(t, nil).newLink(t.Context(), 0, fabric.AnyPeer, 0)
	l.peer, l.err = l.addresses.Insert(open(t, nil).Name())
	for _, prepare := range []func(*link, int) (work, error){allreduce, allgather} {
		w, err := prepare(l, 16)
		require.NoError(t, err)
		assert.ErrorIs(t, w.check(), errPayload)
		require.NoError(t, w.close())
	}
	require.NoError(t, l.close())
}

var garbage []byte

func TestAllocationsOfBothNodesCount(t *testing.T) {
	client := open(t, nil)
	client.ep = meddler{client.ep, func(buf []byte) []byte {
		for range 100 {
			garbage = make([]byte, 32)
		}
		return buf
	}}
	r, err := client.Measure(t.Context(), serve(t, open(t, nil)), Case{Test: Rate, Size: payloadSize, Time: 50 * time.Millisecond})
	require.NoError(t, err)
	// Each node sees them in this one process, though the server may start to look late.
	assert.Greater(t, r.AllocsPerOp, 190.0)
	assert.Less(t, r.AllocsPerOp, 220.0)
}

func TestServerSurvivesBadClients(t *testing.T) {
	t.Parallel()
	dropped := make(chan error, 16)
	node := open(t, func(err error) { dropped <- err })
	server := serve(t, node)
	// rogue sends a request, and returns with the server's answer.
	rogue := func(request uint64) *link {
		l := open(t, nil).newLink(t.Context(), 0, fabric.AnyPeer, 0)
		t.Cleanup(l.endNap)
		l.peer, l.err = l.addresses.Insert(server)
		l.tellAs(12345, 0, make([]byte, 100))
		l.tellAs(tagRequest, request, nil)
		l.tags, _ = l.hearAs(tagAccept)
		return l
	}
	valid := encodeRequest(brief(Bandwidth, 1<<20))

	assert.ErrorContains(t, rogue(99<<sizeBits).close(), "test number 99")
	assert.ErrorContains(t, <-dropped, "test number 99")
	assert.ErrorContains(t, rogue(1<<40).close(), "want 0 to 256 MiB")
	assert.ErrorIs(t, <-dropped, fabric.ErrInvalid)

	rogue(valid).tell(0, make([]byte, 2*maxControl))
	assert.ErrorIs(t, <-dropped, fabric.ErrTruncated)

	dying := rogue(valid)
	dying.tell(1<<62, nil)
	dying.hear()
	require.NoError(t, dying.Close())
	assert.ErrorIs(t, <-dropped, fabric.ErrPeerLost)

	require.NoError(t, rogue(valid).err) // and then silence
	_, err := open(t, nil).Measure(t.Context(), server, brief(Latency, 8))
	require.NoError(t, err)
	assert.ErrorContains(t, <-dropped, "nothing came for")
	assert.Eventually(t, func() bool { return node.ep.Stats().QueuedBytes == 0 }, time.Minute, 10*time.Millisecond, "junk stays queued")
}

func TestContextEndsAMeasurement(t *testing.T) {
	server, client := serve(t, open(t, nil)), open(t, nil)
	for _, test := range []Test{Latency, Put, MRMiss, Allreduce} {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		_, err := client.Measure(ctx, server, Case{Test: test, Size: 8, Time: time.Hour})
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded, test)
	}
	_, err := client.Measure(t.Context(), server, brief(Allgather, 8))
	require.NoError(t, err)
}

// FuzzDecodeRequest checks that only a valid case gets through, unchanged.
func FuzzDecodeRequest(f *testing.F) {
	f.Add(encodeRequest(brief(Allgather, 64)))
	f.Add(failed)
	f.Fuzz(func(t *testing.T, data uint64) {
		if c, err := decodeRequest(data); err == nil {
			require.Equal(t, data, encodeRequest(c))
			require.LessOrEqual(t, c.Size, MaxSize)
		}
	})
}
