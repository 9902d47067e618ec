package encrypt

import (
	"crypto/tls"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"time"
)

const (
	recordHeader = 5
	maxRecord    = 16 << 10 // of plaintext
	// leastPlace is the size from which a caller's buffer is worth a read of its own.
	leastPlace = 2 << 10
	// clearMark starts each message of weft's own handshake, and no record.
	clearMark = 'W'
)

// ErrClear says that the peer has left TLS between two records, for a message of weft's handshake.
var ErrClear = errors.New("bytes that are not encrypted, in place of a TLS record")

// Buffers are shared by sessions whose calls come from one goroutine at a time.
type Buffers struct {
	opened [maxRecord + 1]byte // so that a read never fills it
	joined [maxRecord]byte
	spare  [][]byte // for records that are being sent
	offer  [1][]byte
}

// A Session encrypts one connection, once its handshake has succeeded.
type Session struct {
	Peer *Peer

	conn      *tls.Conn
	handshake *Handshake // until it has ended
	buffers   *Buffers
	in        input
	out       output
}

// A Sink takes what a session has decrypted and found unaltered.
type Sink interface {
	// Place returns where the next bytes belong, or nil.
	Place() []byte
	// Placed says that n bytes are there.
	Placed(n int)
	// Receive takes the next bytes, and keeps no reference to them.
	Receive(data []byte)
}

// Receive gives to the sink the contents of the records that data completes. An error is
// final, and comes with the bytes that were not used. Then, and otherwise if Owes, call Flush.
func (s *Session) Receive(data []byte, to Sink) (rest []byte, err error) {
	s.in.data = data
	for more := false; err == nil && (more || len(s.in.data) > 0); {
		into := to.Place()
		placed := len(into) >= leastPlace
		if !placed {
			into = s.buffers.opened[:]
		}
		var n int
		n, err = s.conn.Read(into)
		more = n == len(into) // crypto/tls may hold the rest of that record
		switch {
		case n == 0:
		case placed:
			to.Placed(n)
		default:
			to.Receive(into[:n])
		}
	}
	rest, s.in.data = s.in.data, nil
	if err == errNoInput { //nolint:errorlint // crypto/tls hands it back as it is
		err = nil
	}
	return rest, err
}

// InRecord reports whether only a part of the last record has come.
func (s *Session) InRecord() bool { return s.in.have > 0 }

// errNoInput is temporary, so crypto/tls keeps what it has of a record, and can be asked again.
var errNoInput = os.ErrDeadlineExceeded

// input is what has come from the peer. It is read a record at a time, so that crypto/tls
// never holds one that it has not opened.
type input struct {
	data   []byte
	header [recordHeader]byte
	have   int // of the header
	left   int // of the record's body
}

func (in *input) read(p []byte) (n int, err error) {
	if len(in.data) == 0 {
		return 0, errNoInput
	}
	if in.have == 0 && in.data[0] == clearMark {
		return 0, ErrClear
	}
	data := in.data[:min(len(in.data), len(p))]
	if in.have < recordHeader {
		n = copy(in.header[in.have:], data)
		in.have += n
		in.left = int(binary.BigEndian.Uint16(in.header[3:]))
	}
	if in.have == recordHeader {
		body := min(in.left, len(data)-n)
		n += body
		if in.left -= body; in.left == 0 {
			in.have = 0
		}
	}
	in.data = in.data[n:]
	return copy(p, data[:n]), nil
}

// A pipe is a session, as crypto/tls sees it.
type pipe struct{ s *Session }

func (p pipe) Read(b []byte) (int, error) {
	if h := p.s.handshake; h != nil {
		return h.read(b)
	}
	return p.s.in.read(b)
}

func (p pipe) Write(b []byte) (int, error) {
	if h := p.s.handshake; h != nil {
		h.write(b)
	} else {
		p.s.queue(b)
	}
	return len(b), nil
}

func (pipe) Close() error                     { return nil }
func (pipe) LocalAddr() net.Addr              { return noAddr{} }
func (pipe) RemoteAddr() net.Addr             { return noAddr{} }
func (pipe) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (pipe) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (pipe) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }

type noAddr struct{}

func (noAddr) Network() string { return "weft" }
func (noAddr) String() string  { return "a link" }
