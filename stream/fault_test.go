package stream_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/stream"
)

func requireNetError(t *testing.T, err error, op string, want error, timeout bool) {
	t.Helper()
	require.ErrorIs(t, err, want)
	require.NotErrorIs(t, err, io.EOF)
	var failure *net.OpError
	require.ErrorAs(t, err, &failure)
	require.Equal(t, op, failure.Op)
	require.Equal(t, timeout, failure.Timeout())
}

func TestRefusedDial(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		cfg.Backlog = 1
		m, server := openMux(t, "", cfg), openMux(t, loopback, cfg)
		address := server.Addr().String()
		refused := func() {
			t.Helper()
			_, err := m.Dial(t.Context(), address)
			requireNetError(t, err, "dial", syscall.ECONNREFUSED, false)
		}
		refused() // no listener

		l, err := server.Listen()
		require.NoError(t, err)
		_, err = server.Listen()
		requireNetError(t, err, "listen", syscall.EADDRINUSE, false)
		waiting, err := m.Dial(t.Context(), address)
		require.NoError(t, err)
		refused() // the backlog is full

		require.NoError(t, l.Close())
		_, err = waiting.Read(make([]byte, 1))
		requireNetError(t, err, "read", syscall.ECONNRESET, false)

		require.NoError(t, server.Close())
		_, err = stream.Dial(t.Context(), address, cfg)
		requireNetError(t, err, "dial", syscall.ECONNREFUSED, false)
		refused() // no endpoint

		l, err = openMux(t, address, cfg).Listen()
		require.NoError(t, err)
		a, b := connect(t, m, l)
		swap(t, a, b, pattern(1, 100), 1)
	})
}

func TestKey(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		cfg.Key = "right"
		l := listen(t, cfg)
		conn, err := stream.Dial(t.Context(), l.Addr().String(), cfg)
		require.NoError(t, err)
		require.NoError(t, conn.Close())

		cfg.Key = "wrong"
		_, err = stream.Dial(t.Context(), l.Addr().String(), cfg)
		requireNetError(t, err, "dial", syscall.ECONNREFUSED, false)
		require.ErrorIs(t, err, fabric.ErrNotAdmitted)
	})
}

func TestDialDeadline(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		silent := openEndpoint(t, cfg, fabric.EndpointConfig{Listen: loopback})
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		_, err := stream.Dial(ctx, silent.Name().String(), cfg)
		requireNetError(t, err, "dial", context.DeadlineExceeded, true)
	})
}

func TestBadArguments(t *testing.T) {
	_, err := stream.Dial(t.Context(), "no port", config("sockets"))
	requireNetError(t, err, "dial", fabric.ErrInvalid, false)
	_, err = stream.Listen(loopback, config("sokets"))
	requireNetError(t, err, "listen", fabric.ErrNoProvider, false)
	_, err = stream.NewMux(nil, nil, stream.Config{})
	require.ErrorIs(t, err, fabric.ErrInvalid)
	for _, cfg := range []stream.Config{{Window: -1}, {Window: 1<<30 + 1}, {Backlog: -1}, {Linger: -1}, {Channel: 1 << 30}} {
		cfg.Hints = config("sockets").Hints
		_, err = stream.Listen(loopback, cfg)
		requireNetError(t, err, "listen", fabric.ErrInvalid, false)
	}
}

func TestClosed(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		m, l := openMux(t, "", cfg), listen(t, cfg)
		a, b := connect(t, m, l)
		c, d := connect(t, m, l)
		one := make([]byte, 1)

		require.NoError(t, l.Close())
		_, err := l.Accept()
		requireNetError(t, err, "accept", net.ErrClosed, false)

		require.NoError(t, a.SetReadDeadline(time.Now()))
		_, err = a.Read(one)
		requireNetError(t, err, "read", os.ErrDeadlineExceeded, true)

		require.NoError(t, a.Close())
		_, err = a.Read(one)
		requireNetError(t, err, "read", net.ErrClosed, false)
		_, err = a.Write(one)
		requireNetError(t, err, "write", net.ErrClosed, false)
		requireNetError(t, a.Close(), "close", net.ErrClosed, false)
		requireNetError(t, a.SetDeadline(time.Time{}), "set", net.ErrClosed, false)

		_, err = b.Read(one)
		require.Equal(t, io.EOF, err)
		_, err = b.Write(one)
		requireNetError(t, err, "write", syscall.EPIPE, false)

		_, err = c.Write([]byte("last"))
		require.NoError(t, err)
		go func() { assert.NoError(t, m.Close()) }()
		_, err = c.Read(one)
		requireNetError(t, err, "read", net.ErrClosed, false)
		got, err := io.ReadAll(d)
		require.NoError(t, err)
		require.Equal(t, "last", string(got))
		_, err = m.Dial(t.Context(), l.Addr().String())
		requireNetError(t, err, "dial", net.ErrClosed, false)
	})
}

func TestEndpointClosedUnderMux(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		ep := openEndpoint(t, cfg, fabric.EndpointConfig{})
		l, err := ep.mux(t, cfg).Listen()
		require.NoError(t, err)
		a, b := connect(t, openMux(t, "", cfg), l)
		go func() { _ = ep.Close() }()
		_, err = b.Read(make([]byte, 1))
		requireNetError(t, err, "read", fabric.ErrClosed, false)
		_, err = a.Read(make([]byte, 1))
		requireNetError(t, err, "read", syscall.ECONNRESET, false)
		_, err = l.Accept()
		requireNetError(t, err, "accept", net.ErrClosed, false)
	})
}

func TestBytesOutliveTheirWriter(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		for _, role := range []string{"farewell", "half farewell"} {
			conn, cmd := startChild(t, role, cfg)
			require.NoError(t, cmd.Wait())
			got, err := io.ReadAll(conn)
			require.NoError(t, err)
			require.True(t, bytes.Equal(pattern(1, farewellSize), got))
		}
	})
}

func TestDeadPeer(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		conn, cmd := startChild(t, "echo", cfg)
		data := pattern(1, 100_000)
		_, err := conn.Write(data)
		require.NoError(t, err)
		_, err = io.ReadFull(conn, make([]byte, 10))
		require.NoError(t, err)
		require.NoError(t, cmd.Process.Kill())

		got, err := io.ReadAll(conn)
		requireNetError(t, err, "read", syscall.ECONNRESET, false)
		require.ErrorIs(t, err, fabric.ErrPeerLost)
		require.True(t, bytes.HasPrefix(data[10:], got))
		_, err = conn.Write(data)
		requireNetError(t, err, "write", syscall.ECONNRESET, false)
		require.NoError(t, conn.Close())
	})
}

// The peer takes nothing, so most frames wait for room when it goes.
func TestLossEndsFramesThatWaitForRoom(t *testing.T) {
	cfg := config("sockets")
	for _, wrap := range []func(fabric.Endpoint) fabric.Endpoint{testenv.ReleasedEndpoint, func(ep fabric.Endpoint) fabric.Endpoint { return ep }} {
		ep := openEndpoint(t, cfg, fabric.EndpointConfig{SendQueue: 1, EagerLimit: 1})
		ep.Endpoint = wrap(ep.Endpoint)
		m := ep.mux(t, cfg)
		l, err := m.Listen()
		require.NoError(t, err)
		stopped := openEndpointOn(t, cfg, fabric.CQConfig{ManualProgress: true}, fabric.EndpointConfig{})
		_, conn := connect(t, stopped.mux(t, cfg), l)
		data := pattern(1, 256<<10)
		_, err = conn.Write(data)
		require.NoError(t, err)

		require.NoError(t, stopped.Close())
		_, err = conn.Read(data)
		requireNetError(t, err, "read", syscall.ECONNRESET, false)
		require.NoError(t, conn.Close())
		a, b := connect(t, openMux(t, "", cfg), l)
		swap(t, a, b, data, 1)
		require.NoError(t, m.Close())
	}
}

func TestStoppedPeerIsOnlySlow(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		conn, cmd := startChild(t, "echo", cfg)
		require.NoError(t, cmd.Process.Signal(syscall.SIGSTOP))
		data := pattern(1, 4<<20)
		require.NoError(t, conn.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		scratch := bytes.Clone(data)
		n, err := conn.Write(scratch)
		requireNetError(t, err, "write", os.ErrDeadlineExceeded, true)
		clear(scratch) // the buffer is ours again

		require.NoError(t, cmd.Process.Signal(syscall.SIGCONT))
		require.NoError(t, conn.(*stream.Conn).CloseWrite())
		got, err := io.ReadAll(conn)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data[:n], got))
	})
}

// More is written than the medium holds, so it cannot all leave.
func TestCloseGoesOnAfterLinger(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		cfg.Linger, cfg.Window = 50*time.Millisecond, floodSize
		conn, cmd := startChild(t, "hear flood", cfg)
		require.NoError(t, cmd.Process.Signal(syscall.SIGSTOP))
		_, err := syscall.Wait4(cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
		require.NoError(t, err)
		_, err = conn.Write(pattern(1, floodSize))
		require.NoError(t, err)
		requireNetError(t, conn.Close(), "close", os.ErrDeadlineExceeded, true)
		require.NoError(t, cmd.Process.Signal(syscall.SIGCONT))
		require.NoError(t, cmd.Wait())
	})
}

// A script speaks the stream protocol by hand, as the dialer of connection 1.
type script struct {
	t     *testing.T
	ep    endpoint
	ch    fabric.Channel
	peer  fabric.Peer
	ended chan error
}

const frameOpen, frameReset, frameData, frameFinish, frameClose = 0x11, 0x13, 0x15, 0x16, 0x17 // version and kind

func newScript(t *testing.T, cfg stream.Config, server fabric.Name) *script {
	s := &script{t: t, ep: openEndpoint(t, cfg, fabric.EndpointConfig{}), ended: make(chan error, 1)}
	var err error
	s.ch, err = s.ep.OpenChannel(fabric.ChannelConfig{Number: 512, Handler: func(c fabric.Completion) { s.ended <- c.Err }})
	require.NoError(t, err)
	s.peer, err = s.ep.av.Insert(server)
	require.NoError(t, err)
	s.send(frameOpen, 4096, nil)
	return s
}

func (s *script) send(kind, value uint64, payload []byte) {
	op := fabric.SendOp{To: s.peer, Tag: kind<<56 | 1<<55 | 1, Data: value, Flags: fabric.Delivered}
	require.NoError(s.t, s.ch.Send(payload, op))
	require.NoError(s.t, <-s.ended)
}

func TestBadFramesCostOneConnection(t *testing.T) {
	cfg := config("sockets")
	cfg.Window = 32 << 10
	l := listen(t, cfg)
	a, b := connect(t, openMux(t, "", cfg), l)
	for name, bad := range map[string]struct {
		kind, value uint64
		size        int
	}{
		"past the window": {frameData, 32 << 10, 1},
		"huge offset":     {frameData, 1<<64 - 1, 2},
		"oversized":       {frameData, 0, 17 << 10},
		"empty data":      {frameData, 0, 0},
		"long stream":     {frameFinish, 1 << 40, 0},
		"second open":     {frameOpen, 1, 0},
		"unknown kind":    {0x1f, 0, 0},
		"other version":   {0x25, 0, 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScript(t, cfg, l.Addr().(stream.Addr).Name)
			conn, err := l.Accept()
			require.NoError(t, err)
			closeLater(t, conn)
			s.send(bad.kind, bad.value, make([]byte, bad.size))
			_, err = conn.Read(make([]byte, 1))
			requireNetError(t, err, "read", fabric.ErrProtocol, false)
		})
	}
	swap(t, a, b, pattern(1, 100_000), 1)
}

func TestMissingBytesAreNotACleanEnd(t *testing.T) {
	cfg := config("sockets")
	l := listen(t, cfg)
	s := newScript(t, cfg, l.Addr().(stream.Addr).Name)
	conn, err := l.Accept()
	require.NoError(t, err)
	closeLater(t, conn)
	s.send(frameFinish, 9, nil)
	s.send(frameData, 3, []byte("def"))
	s.send(frameData, 0, []byte("abc"))
	require.NoError(t, s.ep.Close())
	got, err := io.ReadAll(conn)
	requireNetError(t, err, "read", syscall.ECONNRESET, false)
	require.Equal(t, "abcdef", string(got))
}

// The loss is reported while most frames still wait in the endpoint.
func TestFramesThatArrivedBeforeALossAreRead(t *testing.T) {
	cfg := config("sockets")
	ep := openEndpoint(t, cfg, fabric.EndpointConfig{})
	l, err := ep.mux(t, cfg).Listen()
	require.NoError(t, err)
	s := newScript(t, cfg, ep.Name())
	conn, err := l.Accept()
	require.NoError(t, err)

	// This handler holds up the mux's, while a wait keeps the endpoint receiving.
	gate := make(chan struct{})
	holder, err := ep.OpenChannel(fabric.ChannelConfig{Number: 1, Handler: func(fabric.Completion) { gate <- struct{}{}; <-gate }})
	require.NoError(t, err)
	require.NoError(t, holder.Post(fabric.Completion{}))
	<-gate
	go func() { _, _ = ep.cq.Wait(t.Context(), make([]fabric.Completion, 1)) }()

	data := pattern(1, 5000)
	for i := range data {
		s.send(frameData, uint64(i), data[i:i+1])
	}
	s.send(frameFinish, uint64(len(data)), nil)
	require.NoError(t, s.ep.Close())
	assert.Eventually(t, func() bool { return ep.Stats().LinksLost == 1 }, time.Minute, time.Millisecond)
	close(gate)

	got, err := io.ReadAll(conn)
	require.NoError(t, err)
	require.Equal(t, data, got)
}
