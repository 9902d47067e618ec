// Package mux carries many streams over one connection. A stream whose reader is
// slow holds up no other, and a peer that falls silent is noticed.
//
// A frame is a kind in one byte, and a stream's number and a length in four each.
// Only after a data frame do that many bytes follow.
package mux

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	kindData   = iota + 1
	kindEnd    // no more data follows
	kindCredit // the length is that of data that was read
	kindPing

	headerSize = 9
	// maxWrite is the most that a pipe takes in one piece.
	maxWrite = 4096
	maxData  = maxWrite - headerSize
	// window is the most data of one stream that is sent and not read yet.
	window = 128 << 10
	// beat is the time between pings.
	beat = 500 * time.Millisecond
)

// ErrGarbled reports bytes that no Conn has sent.
var ErrGarbled = errors.New("something else wrote to the connection")

// A Conn is one side of a connection. It is safe for many goroutines.
type Conn struct {
	ctx      context.Context
	fail     context.CancelCauseFunc
	frames   chan []byte
	count    uint32
	patience atomic.Int64
	silence  atomic.Int64 // counted in beats, so that our own pauses do not add to it

	mu      sync.Mutex
	streams map[uint32]*Stream
}

// New starts a Conn with the streams numbered below count. It ends with ctx. After
// that it keeps no call waiting, whatever r and w do.
func New(ctx context.Context, r io.Reader, w io.Writer, count int) *Conn {
	c := &Conn{frames: make(chan []byte, 16), count: uint32(count), streams: map[uint32]*Stream{}}
	c.ctx, c.fail = context.WithCancelCause(ctx)
	go func() { c.fail(c.receive(bufio.NewReaderSize(r, 64<<10))) }()
	go c.transmit(bufio.NewWriterSize(w, maxWrite))
	go c.watch()
	return c
}

// Context ends with the connection, and its cause says why.
func (c *Conn) Context() context.Context { return c.ctx }

// SetPatience sets the silence after which the connection fails. At first it is 0, for none.
func (c *Conn) SetPatience(d time.Duration) {
	c.silence.Store(0)
	c.patience.Store(int64(d))
}

func (c *Conn) watch() {
	for {
		select {
		case <-c.ctx.Done():
			c.mu.Lock()
			defer c.mu.Unlock()
			for _, s := range c.streams {
				s.changed.Broadcast()
			}
			return
		case <-time.After(beat):
		}
		if patience := c.patience.Load(); patience > 0 && c.silence.Add(int64(beat)) > patience {
			c.fail(fmt.Errorf("it was silent for %v", time.Duration(patience)))
		}
		select {
		case c.frames <- Ping():
		default: // there is enough to hear from us
		}
	}
}

// Ping returns a frame that says only that its sender is there. Another process may
// write it to a Conn's pipe at any time, since a Conn writes no frame in parts.
func Ping() []byte { return frame(kindPing, 0, 0, nil) }

func frame(kind byte, stream uint32, length int, data []byte) []byte {
	f := append(make([]byte, 0, headerSize+len(data)), kind)
	return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(f, stream), uint32(length)), data...)
}

func (c *Conn) send(f []byte) error {
	select {
	case c.frames <- f:
	case <-c.ctx.Done():
	}
	return context.Cause(c.ctx)
}

// transmit leaves a broken connection for receive to find, so that the peer's last words are read.
func (c *Conn) transmit(w *bufio.Writer) {
	for c.ctx.Err() == nil {
		select {
		case f := <-c.frames:
			if len(f) > w.Available() {
				_ = w.Flush()
			}
			_, _ = w.Write(f)
			if len(c.frames) == 0 {
				_ = w.Flush()
			}
		case <-c.ctx.Done():
		}
	}
}

// receive never waits for a stream's reader.
func (c *Conn) receive(r io.Reader) error {
	closed := errors.New("the connection was closed")
	header, data := make([]byte, headerSize), make([]byte, maxData)
	for {
		if _, err := io.ReadFull(r, header); err != nil {
			return closed
		}
		c.silence.Store(0)
		kind, number, length := header[0], binary.BigEndian.Uint32(header[1:]), binary.BigEndian.Uint32(header[5:])
		if kind < kindData || kind > kindPing || number >= c.count || length > window || kind == kindData && length > maxData {
			return ErrGarbled
		}
		if kind == kindData {
			if _, err := io.ReadFull(r, data[:length]); err != nil {
				return closed
			}
		}
		if kind != kindPing && !c.Stream(int(number)).take(kind, int(length), data) {
			return ErrGarbled
		}
	}
}

// A Stream carries bytes both ways, for one reader and one writer at a time.
type Stream struct {
	conn   *Conn
	number uint32

	changed  sync.Cond // its lock is the connection's, and guards the rest
	received bytes.Buffer
	ended    bool
	owed     int // bytes that were read, and that the peer has no credit for yet
	credit   int
}

// Stream returns the stream with a number. Neither side has to open it.
func (c *Conn) Stream(number int) *Stream {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.streams[uint32(number)]
	if s == nil {
		s = &Stream{conn: c, number: uint32(number), credit: window}
		s.changed.L, c.streams[s.number] = &c.mu, s
	}
	return s
}

// take reports whether the peer may send such a frame.
func (s *Stream) take(kind byte, length int, data []byte) bool {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	defer s.changed.Broadcast()
	switch kind {
	case kindData:
		s.received.Write(data[:length])
	case kindEnd:
		s.ended = true
	case kindCredit:
		s.credit += length
	}
	return s.received.Len() <= window && s.credit <= window
}

// Read returns all that has arrived before it reports the end of the connection.
func (s *Stream) Read(p []byte) (n int, err error) {
	c, owed := s.conn, 0
	c.mu.Lock()
	for s.received.Len() == 0 && !s.ended && c.ctx.Err() == nil {
		s.changed.Wait()
	}
	if n, err = s.received.Read(p); err != nil && !s.ended {
		err = context.Cause(c.ctx)
	}
	if s.owed += n; s.owed >= window/4 {
		owed, s.owed = s.owed, 0
	}
	c.mu.Unlock()
	if owed > 0 {
		_ = c.send(frame(kindCredit, s.number, owed, nil)) // a later Read reports the error
	}
	return n, err
}

// Write waits while the peer's reader is a window behind.
func (s *Stream) Write(p []byte) (written int, err error) {
	for c := s.conn; written < len(p); {
		c.mu.Lock()
		for s.credit == 0 && c.ctx.Err() == nil {
			s.changed.Wait()
		}
		n := min(len(p)-written, s.credit, maxData)
		s.credit -= n
		c.mu.Unlock()
		if err := c.send(frame(kindData, s.number, n, p[written:written+n])); err != nil {
			return written, err
		}
		written += n
	}
	return written, nil
}

// Close ends what we write. The other direction goes on.
func (s *Stream) Close() error { return s.conn.send(frame(kindEnd, s.number, 0, nil)) }
