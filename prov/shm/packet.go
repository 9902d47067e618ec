package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/sys"
)

// The first byte of each packet on a link's socket is its kind.
const (
	packetBell       = iota // wakes a sleeper
	packetBytes             // the stream, until there are rings
	packetOldSegment        // of the first release, whose slots were one line
	packetMapped            // the stream goes on in the rings
	packetBoard             // a: channel, b: id, c: members; with the descriptor of a barrier, if the leader has one
	packetSegment           // a: slots, b: bytes of data; with a descriptor
	packetNoBoard           // as packetBoard; a member that had opened the barrier could not take it

	packetSize   = 25 // of those with numbers
	maxPacket    = 2048
	packetRounds = 16 // packets before other links get a turn
)

var (
	le           = binary.LittleEndian
	errBadPacket = fmt.Errorf("%w: an unexpected packet on the link's socket", fabric.ErrProtocol)
	errOldLayout = errors.New("the peer is an older build, with another layout of shared memory; sockets reach it")
	bell         = []byte{packetBell}
)

type packet struct {
	kind    byte
	a, b, c uint64
}

func (l *link) sendPacket(p packet, fd int) error {
	var rights []byte
	if fd >= 0 {
		rights = unix.UnixRights(fd)
	}
	b := le.AppendUint64(le.AppendUint64(le.AppendUint64([]byte{p.kind}, p.a), p.b), p.c)
	return os.NewSyscallError("sendmsg", unix.Sendmsg(l.fd, b, rights, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL))
}

// ring wakes the peer. If that fails, it has a packet to wake it, or is gone.
func (l *link) ring() {
	l.port.bells++
	_, _ = sys.Send(l.fd, bell)
}

// sendBytes carries the handshake, whose few bytes always fit in the socket. If
// the peer has gone they are lost, and the socket says so at the next poll.
func (l *link) sendBytes(pieces [][]byte) (n int) {
	for _, b := range pieces {
		if _, errno := sys.Send(l.fd, append([]byte{packetBytes}, b...)); errno != 0 {
			_ = unix.Shutdown(l.fd, unix.SHUT_RDWR)
		}
		n += len(b)
	}
	return n
}

func (l *link) socketReady(events uint32) {
	if events&unix.EPOLLOUT != 0 {
		if err := l.port.host.Watch(l.fd, unix.EPOLLIN, l.socketReady); err != nil {
			l.down(err)
			return
		}
		l.conn.Up()
	}
	for range packetRounds {
		b, fd, err := l.readPacket()
		if errors.Is(err, unix.EAGAIN) {
			return
		}
		if err == nil {
			err = l.packetArrives(b, fd)
		}
		if err != nil {
			// What is in the ring was sent before. A dead peer adds no more, and
			// a live one that misbehaves gets no more than a lap.
			if l.in.slots != nil {
				l.receive()
			}
			l.down(err)
			return
		}
	}
}

// catchUp takes the packets that wait, on a link that has rings. It makes no upcall.
func (l *link) catchUp() {
	for range maxBoards { // more than a socket holds
		b, fd, err := l.readPacket()
		if err != nil { // the socket stays ready if it has ended
			return
		}
		l.port.host.Wake() // the packet would have woken a sleeper
		if err := l.packetArrives(b, fd); err != nil {
			l.fault = err
			l.need()
			return
		}
	}
}

// readPacket returns the next packet, and its descriptor or -1.
func (l *link) readPacket() ([]byte, int, error) {
	buf := l.port.packet[:]
	for {
		n, fd, errno := sys.RecvWithFile(l.fd, buf)
		switch {
		case errno == unix.ECONNRESET: // it left packets unread, and its own still follow
		case errno != 0:
			return nil, -1, errno
		case n == 0:
			sys.Close(fd)
			return nil, -1, io.EOF
		default:
			return buf[:n], fd, nil
		}
	}
}

// packetArrives takes over the descriptor.
func (l *link) packetArrives(b []byte, fd int) error {
	p, rings := packet{kind: b[0]}, l.in.slots != nil
	if len(b) == packetSize {
		p.a, p.b, p.c = le.Uint64(b[1:]), le.Uint64(b[9:]), le.Uint64(b[17:])
	}
	if g := (geometry{int(p.a), int(p.b)}); p.kind == packetSegment && !l.dialed && !rings && l.offered < 0 && g.valid() {
		l.geometry, l.offered = g, fd
		return nil
	}
	defer sys.Close(fd)
	switch {
	case p.kind == packetBell && rings:
		l.need()
	case p.kind == packetBytes && !rings:
		l.conn.Receive(b[1:])
	case p.kind == packetMapped && !rings && l.mem != nil:
		l.useRings()
	case p.kind == packetBoard && rings:
		return l.boardArrives(p, fd)
	case p.kind == packetNoBoard && rings:
		l.boardRefused(barrierID{p.a, p.b, p.c})
	case p.kind == packetOldSegment:
		l.port.host.Log.Info("connection refused", "link", l, "error", errOldLayout) // the engine drops a stranger silently
		return errOldLayout
	default:
		return errBadPacket
	}
	return nil
}
