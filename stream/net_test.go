package stream_test

import (
	"context"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/stream"
)

// A stack is package net or package stream, so that each test shows that they agree.
type stack struct {
	listen func(address string) (net.Listener, error)
	dial   func(ctx context.Context, address string) (net.Conn, error)
}

func asNetDoes(t *testing.T, test func(*testing.T, stack)) {
	t.Run("net", func(t *testing.T) {
		test(t, stack{
			func(a string) (net.Listener, error) { return new(net.ListenConfig).Listen(t.Context(), "tcp", a) },
			func(ctx context.Context, a string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, "tcp", a)
			},
		})
	})
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		t.Run("plain", func(t *testing.T) {
			test(t, stack{
				func(a string) (net.Listener, error) { return stream.Listen(a, cfg) },
				func(ctx context.Context, a string) (net.Conn, error) { return stream.Dial(ctx, a, cfg) },
			})
		})
		t.Run("mux", func(t *testing.T) {
			test(t, stack{func(a string) (net.Listener, error) {
				m, err := stream.Open(a, cfg)
				if err != nil {
					return nil, err
				}
				closeLater(t, m)
				return m.Listen()
			}, openMux(t, "", cfg).Dial})
		})
	})
}

func (s stack) mustListen(t *testing.T, address string) net.Listener {
	l, err := s.listen(address)
	require.NoError(t, err)
	closeLater(t, l)
	return l
}

func (s stack) connect(t *testing.T, address string, l net.Listener) (dialed, accepted net.Conn) {
	dialed, err := s.dial(t.Context(), address)
	require.NoError(t, err)
	closeLater(t, dialed)
	accepted, err = l.Accept()
	require.NoError(t, err)
	closeLater(t, accepted)
	return dialed, accepted
}

func carries(t *testing.T, from, to net.Conn) {
	_, err := from.Write([]byte("hello"))
	require.NoError(t, err)
	got := make([]byte, 5)
	_, err = io.ReadFull(to, got)
	require.NoError(t, err)
	require.Equal(t, "hello", string(got))
}

func TestBothEndsAgreeOnAddresses(t *testing.T) {
	asNetDoes(t, func(t *testing.T, s stack) {
		l := s.mustListen(t, loopback)
		_, port, _ := net.SplitHostPort(l.Addr().String())
		seen := map[string]bool{}
		for _, host := range []string{"127.0.0.1", "localhost", "", "0.0.0.0"} {
			dialed, accepted := s.connect(t, net.JoinHostPort(host, port), l)
			require.Equal(t, l.Addr().String(), dialed.RemoteAddr().String())
			require.Equal(t, l.Addr().String(), accepted.LocalAddr().String())
			client := netip.MustParseAddrPort(accepted.RemoteAddr().String())
			require.True(t, client.Addr().IsLoopback() && client.Port() != 0, client)
			require.False(t, seen[client.String()], "two connections from %v", client)
			if own := dialed.LocalAddr().String(); !seen[own] { // two dialers may pick one port
				require.Equal(t, own, client.String())
			}
			seen[client.String()] = true
		}
	})
}

func TestPortsAsNetTakesThem(t *testing.T) {
	asNetDoes(t, func(t *testing.T, s stack) {
		l := s.mustListen(t, "127.0.0.1:")
		s.connect(t, l.Addr().String(), l)
		_, err := s.listen(l.Addr().String())
		require.ErrorIs(t, err, syscall.EADDRINUSE)
		_, err = s.dial(t.Context(), "127.0.0.1:no-such-port")
		require.ErrorAs(t, err, new(*net.DNSError))
	})
}

func TestSuccessorTakesOverWhileConnectionsDrain(t *testing.T) {
	asNetDoes(t, func(t *testing.T, s stack) {
		l := s.mustListen(t, loopback)
		address := l.Addr().String()
		var draining [][2]net.Conn
		for range 3 {
			dialed, accepted := s.connect(t, address, l)
			draining = append(draining, [2]net.Conn{dialed, accepted})
			require.NoError(t, l.Close())
			_, err := s.dial(t.Context(), address)
			require.ErrorIs(t, err, syscall.ECONNREFUSED)
			l = s.mustListen(t, address)
		}
		for _, c := range draining {
			carries(t, c[0], c[1])
			carries(t, c[1], c[0])
		}
	})
}

func TestMuxListensAgain(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		m := openMux(t, loopback, cfg)
		l, err := m.Listen()
		require.NoError(t, err)
		require.NoError(t, l.Close())
		other, err := stream.Listen(m.Addr().String(), cfg)
		require.NoError(t, err)
		_, err = m.Listen()
		require.ErrorIs(t, err, syscall.EADDRINUSE)
		require.NoError(t, other.Close())
		l, err = m.Listen()
		require.NoError(t, err)
		dialed, accepted := connect(t, openMux(t, "", cfg), l)
		carries(t, dialed, accepted)
	})
}

func TestAcceptHasADeadline(t *testing.T) {
	asNetDoes(t, func(t *testing.T, s stack) {
		l := s.mustListen(t, loopback)
		timed := l.(interface{ SetDeadline(time.Time) error })
		require.NoError(t, timed.SetDeadline(time.Now().Add(10*time.Millisecond)))
		for range 2 {
			_, err := l.Accept()
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			require.True(t, os.IsTimeout(err))
		}
		require.NoError(t, timed.SetDeadline(time.Time{}))
		s.connect(t, l.Addr().String(), l)
		require.NoError(t, l.Close())
		require.ErrorIs(t, timed.SetDeadline(time.Time{}), net.ErrClosed)
	})
}

func TestCloseRead(t *testing.T) {
	asNetDoes(t, func(t *testing.T, s stack) {
		l := s.mustListen(t, loopback)
		dialed, accepted := s.connect(t, l.Addr().String(), l)
		var reader sync.WaitGroup
		reader.Go(func() {
			_, err := accepted.Read(make([]byte, 1))
			assert.Equal(t, io.EOF, err)
		})
		require.NoError(t, accepted.(interface{ CloseRead() error }).CloseRead())
		reader.Wait()
		carries(t, accepted, dialed)
		if _, ours := dialed.(*stream.Conn); ours { // Linux lets the writer stall
			_, err := dialed.Write(make([]byte, 4<<20))
			require.NoError(t, err)
		}
	})
}

func listeningSockets() (n int) {
	paths, _ := filepath.Glob("/proc/self/fd/*")
	for _, path := range paths {
		fd, _ := strconv.Atoi(filepath.Base(path))
		accepts, _ := syscall.GetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_ACCEPTCONN)
		n += accepts & 1
	}
	return n
}

func TestDialersOpenNoPort(t *testing.T) {
	eachProvider(t, func(t *testing.T, cfg stream.Config) {
		before := listeningSockets()
		l := listen(t, cfg)
		require.Greater(t, listeningSockets(), before)
		c, err := stream.Dial(t.Context(), l.Addr().String(), cfg)
		require.NoError(t, err)
		closeLater(t, c)
		cfg.DialOnly = true
		m := openMux(t, "", cfg)
		connect(t, m, l)
		require.NoError(t, l.Close())
		require.Equal(t, before, listeningSockets())
		_, err = m.Listen()
		require.ErrorContains(t, err, "DialOnly")
	})
}

// A path is long if what is written does not wait for an answer. So the relay
// passes none back, and must still get the windows of all the connections.
func TestWindowsFillALongPath(t *testing.T) {
	for conns, window := range map[int]int{1: 16 << 20, 12: 512 << 10} {
		cfg := config("sockets")
		cfg.Window, cfg.Linger = window, time.Millisecond
		l := listen(t, cfg)
		relay, err := new(net.ListenConfig).Listen(t.Context(), "tcp", loopback)
		require.NoError(t, err)
		closeLater(t, relay)
		var answers sync.Mutex
		go relayOne(t, relay, l.Addr().String(), &answers)

		s := stack{dial: openMux(t, "", cfg).Dial}
		var pairs [][2]net.Conn
		for range conns {
			dialed, accepted := s.connect(t, relay.Addr().String(), l)
			pairs = append(pairs, [2]net.Conn{dialed, accepted})
		}
		answers.Lock()
		var writers sync.WaitGroup
		for _, c := range pairs {
			require.NoError(t, c[0].SetDeadline(time.Now().Add(30*time.Second)))
			require.NoError(t, c[1].SetDeadline(time.Now().Add(30*time.Second)))
			writers.Go(func() {
				_, err := c[0].Write(make([]byte, window))
				assert.NoError(t, err)
			})
		}
		for _, c := range pairs {
			_, err := io.CopyN(io.Discard, c[1], int64(window))
			assert.NoError(t, err)
		}
		writers.Wait()
		answers.Unlock()
	}
}

// relayOne relays one connection, and holds the server's bytes back while answers is locked.
func relayOne(t *testing.T, relay net.Listener, address string, answers *sync.Mutex) {
	front, err := relay.Accept()
	if !assert.NoError(t, err) {
		return
	}
	defer func() { _ = front.Close() }()
	back, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
	if !assert.NoError(t, err) {
		return
	}
	go func() {
		defer func() { _ = back.Close() }()
		_, _ = io.Copy(back, front)
	}()
	for buf := make([]byte, 4096); ; {
		n, err := back.Read(buf)
		if err != nil {
			return
		}
		answers.Lock()
		_, _ = front.Write(buf[:n])
		answers.Unlock()
	}
}

func TestSuccessorWithANewKey(t *testing.T) {
	cfg := config("sockets")
	cfg.Key, cfg.Hints.Config.Encrypt = "barley", true
	client, l := openMux(t, "", cfg), listen(t, cfg)
	s, address := stack{dial: client.Dial}, l.Addr().String()
	for _, cfg.Key = range []string{"barley", "rye", "oats"} {
		s.connect(t, address, l) // which keeps the link
		require.NoError(t, l.Close())
		var err error
		l, err = stream.Listen(address, cfg)
		require.NoError(t, err)
		closeLater(t, l)
		require.NoError(t, client.SetKeys(cfg.Key))
	}
	dialed, accepted := s.connect(t, address, l)
	require.NotNil(t, dialed.(*stream.Conn).TLS())
	require.True(t, accepted.RemoteAddr().(stream.Addr).AddrPort.Addr().IsLoopback())
}
