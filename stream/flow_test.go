package stream_test

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/stream"
)

// swap has each end write the block that many times, while it reads the other's.
func swap(t *testing.T, a, b *stream.Conn, block []byte, times int) {
	var wg sync.WaitGroup
	for _, c := range []*stream.Conn{a, b} {
		wg.Go(func() {
			sizes := rand.New(rand.NewPCG(1, 2))
			for range times {
				for rest := block; len(rest) > 0; {
					n, err := c.Write(rest[:min(len(rest), 1+sizes.IntN(1<<sizes.IntN(20)))])
					if !assert.NoError(t, err) {
						return
					}
					rest = rest[n:]
				}
			}
			assert.NoError(t, c.CloseWrite())
		})
		wg.Go(func() {
			got := make([]byte, len(block))
			for range times {
				_, err := io.ReadFull(c, got)
				if !assert.NoError(t, err) || !assert.True(t, bytes.Equal(block, got), "wrong bytes") {
					_ = c.Close()
					return
				}
			}
			_, err := c.Read(got)
			assert.Equal(t, io.EOF, err)
		})
	}
	wg.Wait()
}

var full = flag.Bool("full", false, "write 100 MiB each way through the smallest window")

func TestBothWriteWithTheSmallestWindow(t *testing.T) {
	mib := 8 // far more than all the buffers on the way hold
	if *full {
		mib = 100
	}
	for _, provider := range []string{"sockets", "shm"} {
		t.Run(provider, func(t *testing.T) {
			cfg := config(provider)
			cfg.Window = 1
			a, b := pair(t, cfg)
			swap(t, a, b, pattern(1, 1<<20+1), mib)
		})
	}
}

// Small frames overtake large ones here, which go by rendezvous.
func TestSmallestEndpointQueues(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		for _, ec := range []fabric.EndpointConfig{
			{SendQueue: 1, RecvQueue: 1, EagerLimit: 1, Window: 1, Depth: 1, Announcements: 1},
			{Window: 1},
		} {
			l, err := openEndpoint(t, cfg, ec).mux(t, cfg).Listen()
			require.NoError(t, err)
			m := openEndpoint(t, cfg, ec).mux(t, cfg)
			var wg sync.WaitGroup
			for i := range 3 {
				a, b := connect(t, m, l)
				wg.Go(func() { swap(t, a, b, pattern(byte(i), 1<<20), 1) })
			}
			wg.Wait()
		}
	})
}

func TestProviderWithoutRequests(t *testing.T) {
	cfg := config("sockets")
	for _, ec := range []fabric.EndpointConfig{{}, {SendQueue: 1, RecvQueue: 1, EagerLimit: 1, Window: 1, Depth: 1, Announcements: 1}} {
		server, client := openEndpoint(t, cfg, ec), openEndpoint(t, cfg, ec)
		server.Endpoint, client.Endpoint = testenv.ReleasedEndpoint(server.Endpoint), testenv.ReleasedEndpoint(client.Endpoint)
		l, err := server.mux(t, cfg).Listen()
		require.NoError(t, err)
		m := client.mux(t, cfg)
		var wg sync.WaitGroup
		for i := range 3 {
			a, b := connect(t, m, l)
			wg.Go(func() {
				swap(t, a, b, pattern(byte(i), 1<<20), 1)
				assert.NoError(t, errors.Join(a.Close(), b.Close()))
			})
		}
		wg.Wait()

		a, b := connect(t, m, l)
		require.NoError(t, server.Close())
		_, err = a.Read(make([]byte, 1))
		requireNetError(t, err, "read", fabric.ErrPeerLost, false)
		_, err = b.Read(make([]byte, 1))
		requireNetError(t, err, "read", fabric.ErrClosed, false)
	}
}

func TestManyConnectionsOnOneEndpoint(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		ep := openEndpoint(t, cfg, fabric.EndpointConfig{})
		m, l := ep.mux(t, cfg), listen(t, cfg)
		var wg sync.WaitGroup
		for i := range 200 {
			a, b := connect(t, m, l)
			wg.Go(func() { swap(t, a, b, pattern(byte(i), 20_000+i), 2) })
		}
		wg.Wait()
		assert.EqualValues(t, 1, ep.Stats().LinksMade)
	})
}

func TestDialSelf(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		for _, address := range []string{"", loopback} {
			m := openMux(t, address, cfg)
			l, err := m.Listen()
			require.NoError(t, err)
			a, b := connect(t, m, l)
			swap(t, a, b, pattern(1, 1<<20), 1)
		}
	})
}

func heap() int {
	var s runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&s)
	return int(s.HeapAlloc)
}

func TestStalledConnection(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		cfg.Window = 16 << 20 // well above the 4 MiB that each endpoint may keep for reuse, as timing has it
		m, l := openMux(t, "", cfg), listen(t, cfg)
		stalled, unread := connect(t, m, l)
		a, b := connect(t, m, l)
		c, d := connect(t, m, l)
		data := pattern(1, 2*cfg.Window)
		swap(t, a, b, data[:4<<20], 1) // the transport's buffers reach their size
		before := heap()

		// This size would waste half of each receive buffer, if they were all kept.
		for rest := data[:cfg.Window]; len(rest) > 0; {
			n, err := stalled.Write(rest[:min(len(rest), 8<<10+1)])
			require.NoError(t, err)
			rest = rest[n:]
		}
		require.NoError(t, stalled.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
		n, err := stalled.Write(data[cfg.Window:])
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.Zero(t, n, "wrote past the window")

		require.NoError(t, stalled.SetWriteDeadline(time.Time{}))
		done := make(chan error)
		go func() {
			_, err := stalled.Write(data[cfg.Window:])
			done <- errors.Join(err, stalled.Close())
		}()
		swap(t, c, d, data[:4<<20], 1)
		assert.Less(t, heap()-before, cfg.Window*7/4)

		got, err := io.ReadAll(unread)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
		require.NoError(t, <-done)
	})
}

func TestHalfClose(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		a, b := pair(t, cfg)
		_, err := fmt.Fprint(a, "question")
		require.NoError(t, err)
		require.NoError(t, a.CloseWrite())

		part := make([]byte, 5)
		_, err = io.ReadFull(b, part)
		require.NoError(t, err)
		rest, err := io.ReadAll(b)
		require.NoError(t, err)
		require.Equal(t, "quest|ion", string(part)+"|"+string(rest))

		_, err = fmt.Fprint(b, "answer")
		require.NoError(t, errors.Join(err, b.Close()))
		got, err := io.ReadAll(a)
		require.NoError(t, err)
		require.Equal(t, "answer", string(got))
	})
}

func TestRoundTripAllocatesNothing(t *testing.T) {
	for _, provider := range providers {
		t.Run(provider, func(t *testing.T) {
			conn, _ := startChild(t, "echo", config(provider))
			out, in := pattern(1, 8), make([]byte, 8)
			var err error
			allocs := testing.AllocsPerRun(500, func() { err = errors.Join(err, roundTrip(conn, out, in)) })
			require.NoError(t, err)
			require.Zero(t, allocs)
		})
	}
}

func roundTrip(conn net.Conn, out, in []byte) error {
	out[0]++
	if _, err := conn.Write(out); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, in); err != nil {
		return err
	}
	if !bytes.Equal(out, in) {
		return errors.New("the echo differs")
	}
	return nil
}

// A smallInjects is an endpoint whose provider injects at most 8 bytes.
type smallInjects struct{ fabric.Endpoint }

func (e smallInjects) OpenChannel(cfg fabric.ChannelConfig) (fabric.Channel, error) {
	ch, err := e.Endpoint.OpenChannel(cfg)
	return smallInjectChannel{ch}, err
}

type smallInjectChannel struct{ fabric.Channel }

func (ch smallInjectChannel) Send(buf []byte, op fabric.SendOp) error {
	if op.Flags&fabric.Inject != 0 && len(buf) > 8 {
		return fabric.ErrInvalid
	}
	return ch.Channel.Send(buf, op)
}

func TestAnyInjectLimit(t *testing.T) {
	cfg := config("sockets")
	ep := openEndpoint(t, cfg, fabric.EndpointConfig{})
	ep.Endpoint = smallInjects{ep.Endpoint}
	a, b := connect(t, ep.mux(t, cfg), listen(t, cfg))
	swap(t, a, b, pattern(1, 1000), 10)
}

func TestDialWithNoHost(t *testing.T) {
	cfg := config("sockets")
	_, port, err := net.SplitHostPort(listen(t, cfg).Addr().String())
	require.NoError(t, err)
	conn, err := stream.Dial(t.Context(), ":"+port, cfg)
	require.NoError(t, err)
	require.NoError(t, conn.Close())
}
