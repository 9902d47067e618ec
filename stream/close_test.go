package stream_test

import (
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/stream"
)

var ends = map[string]func(*stream.Conn) error{"Close": (*stream.Conn).Close, "CloseWrite": (*stream.Conn).CloseWrite}

func eachEnd(t *testing.T, test func(*testing.T, stream.Config, func(*stream.Conn) error)) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		for name, end := range ends {
			t.Run(name, func(t *testing.T) { test(t, cfg, end) })
		}
	})
}

// pausedPair returns a reader that runs only inside its own calls, and its writer.
func pausedPair(t *testing.T, cfg stream.Config, writer endpoint) (a, b *stream.Conn) {
	reader := openEndpointOn(t, cfg, fabric.CQConfig{ManualProgress: true}, fabric.EndpointConfig{})
	l, err := writer.mux(t, cfg).Listen()
	require.NoError(t, err)
	return connect(t, reader.mux(t, cfg), l)
}

func write(t *testing.T, c net.Conn, data []byte) {
	t.Helper()
	_, err := c.Write(data)
	require.NoError(t, err)
}

func readToEOF(t *testing.T, c net.Conn, want []byte) {
	t.Helper()
	got, err := io.ReadAll(c)
	require.NoError(t, err)
	testenv.Same(t, want, got)
}

func pause(t *testing.T, cmd *exec.Cmd) {
	require.NoError(t, cmd.Process.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
	require.NoError(t, err)
}

// Announced bytes, injected or not, await the reader's answer. A provider of the first
// release cannot tell what the peer's host has.
func TestEndWaitsForWhatIsOutstanding(t *testing.T) {
	eachEnd(t, func(t *testing.T, cfg stream.Config, end func(*stream.Conn) error) {
		cfg.Linger = 20 * time.Millisecond
		for _, c := range []struct {
			eagerLimit, size int
			released         bool
		}{{1, 1000, false}, {1, 10_000, false}, {0, 1000, true}} {
			writer := openEndpoint(t, cfg, fabric.EndpointConfig{EagerLimit: c.eagerLimit})
			if c.released {
				writer.Endpoint = testenv.ReleasedEndpoint(writer.Endpoint)
			}
			a, b := pausedPair(t, cfg, writer)
			data := pattern(1, c.size)
			write(t, b, data)
			requireNetError(t, end(b), "close", os.ErrDeadlineExceeded, true)
			readToEOF(t, a, data)
		}
	})
}

func TestEndDoesNotWaitForAPausedPeer(t *testing.T) {
	eachEnd(t, func(t *testing.T, cfg stream.Config, end func(*stream.Conn) error) {
		writer := openEndpoint(t, cfg, fabric.EndpointConfig{})
		a, b := pausedPair(t, cfg, writer)
		data := pattern(1, 20_000)
		write(t, b, data)
		require.NoError(t, end(b))
		require.NoError(t, writer.Close())
		readToEOF(t, a, data)
	})
}

func TestLastCloseDoesNotWaitForAPausedPeer(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		conn, cmd := startChild(t, "hear a byte", cfg)
		pause(t, cmd)
		write(t, conn, []byte{1})
		start := time.Now()
		require.NoError(t, conn.Close())
		require.Less(t, time.Since(start), 2*time.Second)
		require.NoError(t, cmd.Process.Signal(syscall.SIGCONT))
		require.NoError(t, cmd.Wait())
	})
}

// The peer's credit runs out long before the last close frame.
func TestManyIdleConnectionsToAPausedPeerClosePromptly(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		reader := openEndpointOn(t, cfg, fabric.CQConfig{ManualProgress: true}, fabric.EndpointConfig{Window: 1})
		m, l := reader.mux(t, cfg), listen(t, cfg)
		var readers, writers [200]*stream.Conn
		for i := range readers {
			readers[i], writers[i] = connect(t, m, l)
			write(t, writers[i], []byte{1})
			_, err := readers[i].Read(make([]byte, 1))
			require.NoError(t, err)
		}
		start := time.Now()
		for _, c := range writers {
			require.NoError(t, c.Close())
		}
		require.NoError(t, l.Close())
		require.Less(t, time.Since(start), 2*time.Second)
		for _, c := range readers {
			readToEOF(t, c, []byte{})
		}
	})
}

func TestCloseWriteKeepsTheWriteDeadline(t *testing.T) {
	cfg := config("sockets")
	cfg.Linger = time.Hour
	a, b := pausedPair(t, cfg, openEndpoint(t, cfg, fabric.EndpointConfig{}))
	data := pattern(1, farewellSize)
	write(t, b, data)
	require.NoError(t, b.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
	for range 2 { // the second time it has passed already
		requireNetError(t, b.CloseWrite(), "close", os.ErrDeadlineExceeded, true)
	}
	readToEOF(t, a, data)
	require.NoError(t, a.Close())
}

func TestBothSidesHalfCloseBeforeReading(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		a, b := pair(t, cfg)
		data := pattern(1, 512<<10)
		for _, c := range []*stream.Conn{a, b} {
			write(t, c, data)
			require.NoError(t, c.CloseWrite())
		}
		readToEOF(t, a, data)
		readToEOF(t, b, data)
	})
}

// childOf is startChild for a mux whose endpoint the test can watch.
func childOf(t *testing.T, role string, cfg stream.Config) (m *stream.Mux, c *stream.Conn, cmd *exec.Cmd, awaitLoss func()) {
	ep := openEndpoint(t, cfg, fabric.EndpointConfig{})
	m = ep.mux(t, cfg)
	lost := make(chan struct{}, 8)
	_, err := ep.OpenChannel(fabric.ChannelConfig{Number: 1, ReportLoss: true, Handler: func(fabric.Completion) { lost <- struct{}{} }})
	require.NoError(t, err)
	conn, cmd := startChildWith(t, role, cfg, m.Dial)
	return m, conn.(*stream.Conn), cmd, func() { <-lost }
}

func TestLostBytesAreReportedOnce(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		for _, size := range []int{1, farewellSize} {
			for _, by := range []string{"Close", "CloseWrite", "Mux.Close"} {
				m, conn, cmd, awaitLoss := childOf(t, "echo", cfg)
				pause(t, cmd)
				write(t, conn, make([]byte, size))
				require.NoError(t, cmd.Process.Kill())
				awaitLoss()
				if end := ends[by]; end != nil {
					requireNetError(t, end(conn), "close", fabric.ErrUndelivered, false)
					require.NoError(t, m.Close())
				} else {
					requireNetError(t, m.Close(), "close", fabric.ErrUndelivered, false)
				}
			}
		}
	})
}

func TestPeerThatReadEverythingAndLeftIsNoLoss(t *testing.T) {
	eachEnd(t, func(t *testing.T, cfg stream.Config, end func(*stream.Conn) error) {
		m, conn, _, awaitLoss := childOf(t, "hear a byte", cfg)
		write(t, conn, []byte{1})
		awaitLoss()
		require.NoError(t, end(conn))
		require.NoError(t, m.Close())
	})
}

// The reader closes while it still lacks bytes of a stream that has ended.
func TestCloseIsAnsweredWithBytesMissing(t *testing.T) {
	cfg := config("sockets")
	l := listen(t, cfg)
	s := newScript(t, cfg, l.Addr().(stream.Addr).Name)
	conn, err := l.Accept()
	require.NoError(t, err)
	s.send(frameClose, 9, nil)
	s.send(frameData, 0, []byte("a"))
	_, err = conn.Read(make([]byte, 1))
	require.NoError(t, err)
	require.NoError(t, conn.Close())
	require.NoError(t, s.ch.Recv(nil, fabric.RecvOp{Tag: frameReset<<56 | 1}))
	require.NoError(t, <-s.ended)
}
