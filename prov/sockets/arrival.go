package sockets

import (
	"math"

	"golang.org/x/sys/unix"
)

// Shutdown waits for the peer's kernel: closing with unread input resets the
// connection, and discards what that kernel does not have.
func (l *link) Shutdown() bool {
	if !l.shut && unix.Shutdown(l.fd, unix.SHUT_WR) != nil {
		return false // the connection is gone, and a read will say how
	}
	l.shut = true
	return l.Outstanding() == 0
}

// Outstanding implements [engine.Tracker]. A kernel ends a connection with a reset if its
// process has left bytes unread, and does not say how many.
func (l *link) Outstanding() int {
	request := uint(unix.SIOCOUTQ)
	if l.onThisHost && !l.dead { // where sent is as good as acknowledged, which may be delayed
		request = unix.SIOCOUTQNSD
	}
	left, err := unix.IoctlGetUint32(l.fd, request)
	if err != nil || l.cause == unix.ECONNRESET { //nolint:errorlint // a bare errno
		return math.MaxInt
	}
	if l.shut && left > 0 {
		left-- // the FIN counts as a byte
	}
	return int(left)
}
