package sockets

import (
	"errors"
	"io"
	"math"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/testenv"
)

// loopbackLink returns a link with no port, and its far end.
func loopbackLink(t *testing.T, onThisHost bool) (*link, net.Conn) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer func() { require.NoError(t, listener.Close()) }()
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Close(fd)) })
	err = unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: listener.Addr().(*net.TCPAddr).Port})
	if err != nil {
		require.ErrorIs(t, err, unix.EINPROGRESS)
	}
	far, err := listener.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = far.Close() }) // the test may have
	return &link{fd: fd, onThisHost: onThisHost}, far
}

func TestOutstanding(t *testing.T) {
	for _, onThisHost := range []bool{false, true} {
		l, far := loopbackLink(t, onThisHost)
		require.Zero(t, l.Outstanding())
		given := 0
		for buf := make([]byte, 1<<20); ; {
			n, err := unix.Write(l.fd, buf)
			if err != nil {
				require.ErrorIs(t, err, unix.EAGAIN)
				break
			}
			given += n
		}
		require.Positive(t, l.Outstanding())
		require.LessOrEqual(t, l.Outstanding(), given)
		require.False(t, l.Shutdown())

		read, err := io.Copy(io.Discard, far)
		require.NoError(t, err)
		require.EqualValues(t, given, read)
		require.Eventually(t, l.Shutdown, testenv.Patience, time.Millisecond)
		require.Zero(t, l.Outstanding())
	}
}

func TestTheEndOfTheStreamIsNotOutstanding(t *testing.T) {
	l, _ := loopbackLink(t, false)
	require.True(t, l.Shutdown(), "the peer's kernel may delay its acknowledgement")
}

func TestOutstandingAfterThePeerHasGone(t *testing.T) {
	const size = 100
	for read, want := range map[int]int{size: 0, size - 1: math.MaxInt} {
		l, far := loopbackLink(t, true)
		_, err := unix.Write(l.fd, make([]byte, size))
		require.NoError(t, err)
		_, err = io.ReadFull(far, make([]byte, read))
		require.NoError(t, err)
		require.NoError(t, far.Close())
		require.Eventually(t, func() bool {
			_, l.cause = unix.Read(l.fd, make([]byte, 1))
			return !errors.Is(l.cause, unix.EAGAIN)
		}, testenv.Patience, time.Millisecond)
		l.dead = true
		require.Equal(t, want, l.Outstanding())
	}
}
