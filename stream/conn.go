package stream

import (
	"crypto/tls"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// A Conn is a [net.Conn] over a fabric, which can also be half closed.
type Conn struct {
	m      *Mux
	remote *remote
	id     connID

	local, addr Addr                 // this end and the remote one, set before the connection is handed out
	tls         *tls.ConnectionState // likewise

	reading, writing sync.Mutex // admit one Read and one Write to their waiters

	// The mux's mutex guards the rest.
	reader, writer, closer waiter

	in      inbox
	readErr error // follows what is in the inbox

	out        buffer // written, and not yet posted
	written    uint64
	sent       uint64 // posted
	credit     uint64 // the offset up to which the peer has room
	window     uint64 // the peer's
	owed       uint8  // a bit for each kind of frame to send, but data
	unfinished int    // sends that have not completed
	leaving    int    // those among them with data
	writeErr   error
	lost       error // why its link went down

	// What became of the written bytes. See delivery.go.
	lastEnd    uint64 // remote.ends, when data last left
	delivered  bool   // the peer's host has them all
	doubted    bool   // some may not have arrived
	excused    bool   // the peer wants no more, or the program knows of the failure
	unreported error  // the loss that Close is to report

	linked     bool // its first frame has ended, so it joined remote.linked
	accepted   bool
	awaited    bool // the peer has closed, and waits for confirm
	muted      bool // it sends no more, except perhaps a reset
	resetting  bool // its reset is unfinished, and closing the channel would cancel it
	closed     bool // on this side
	deaf       bool // after CloseRead
	turnedAway bool // its reset says that the address was given up
	released   bool // by a call of Close
}

func (m *Mux) newConn(r *remote, id connID) *Conn {
	c := &Conn{m: m, remote: r, id: id}
	c.in.limit = uint64(m.cfg.Window)
	r.conns[id], r.down = c, false
	m.conns++
	return c
}

// LocalAddr returns this end's address, which is an [Addr].
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns the peer's address, which is an [Addr].
func (c *Conn) RemoteAddr() net.Addr { return c.addr }

func (c *Conn) error(op string, err error) error { return opError(op, c.local, c.addr, err) }

// Read implements [net.Conn]. Bytes that arrived before the peer was lost come
// ahead of the error.
func (c *Conn) Read(p []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	m := c.m
	m.mu.Lock()
	defer m.unlockAndFlush()
	for {
		switch {
		case c.closed:
			return 0, c.error("read", net.ErrClosed)
		case len(p) == 0:
			return 0, nil
		case c.reader.expired:
			return 0, c.error("read", os.ErrDeadlineExceeded)
		case c.in.len() > 0:
			return c.take(p), nil
		case c.in.atEOF() || c.deaf:
			return 0, io.EOF
		case c.readErr != nil:
			return 0, c.failure("read", c.readErr)
		}
		m.wait(&c.reader)
	}
}

// take fills p from the inbox, and gives the peer credit for it.
func (c *Conn) take(p []byte) (n int) {
	for n < len(p) && c.in.len() > 0 {
		n += c.in.read(p[n:])
		c.giveCredit()
		if n < len(p) && c.in.len() > 0 {
			c.m.letOthersIn()
		}
	}
	return n
}

func (c *Conn) giveCredit() {
	if window := uint64(c.m.cfg.Window); !c.in.ended && c.in.limit-c.in.consumed <= window-window/4 {
		c.in.limit = c.in.consumed + window
		c.owe(kindCredit)
	}
}

// CloseRead ends reading: Read returns [io.EOF], and what the peer writes is dropped.
func (c *Conn) CloseRead() error {
	c.m.mu.Lock()
	defer c.m.unlockAndFlush()
	if c.closed {
		return c.error("close", net.ErrClosed)
	}
	c.deaf = true
	c.dropInput()
	c.reader.wake()
	return nil
}

func (c *Conn) dropInput() {
	c.in.drop()
	c.giveCredit()
}

// letOthersIn lets other connections run between the chunks of a long copy.
func (m *Mux) letOthersIn() {
	m.mu.Unlock()
	m.mu.Lock()
}

// Write implements [net.Conn]. It copies p, and so its deadline holds whatever
// the peer does. The connection is still good after a timeout.
func (c *Conn) Write(p []byte) (n int, err error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	m := c.m
	m.mu.Lock()
	defer m.unlockAndFlush()
	for {
		switch {
		case c.closed:
			return n, c.error("write", net.ErrClosed)
		case c.writer.expired:
			return n, c.error("write", os.ErrDeadlineExceeded)
		case c.writeErr != nil:
			return n, c.failure("write", c.writeErr)
		case len(p) == 0:
			return 0, nil
		}
		room := c.room()
		if room == 0 {
			m.wait(&c.writer)
			continue
		}
		piece := p[n:min(len(p), n+room)]
		c.send(piece)
		n += len(piece)
		if n == len(p) {
			return n, nil
		}
		m.letOthersIn()
	}
}

// CloseWrite ends this side's stream: the peer reads [io.EOF] after what was
// written. Reading goes on. It waits and reports as [Conn.Close] does, so that the
// program may exit, but no longer than until the write deadline.
func (c *Conn) CloseWrite() error {
	m := c.m
	m.mu.Lock()
	if c.closed {
		m.mu.Unlock()
		return c.error("close", net.ErrClosed)
	}
	if c.writeErr == nil {
		c.writeErr = syscall.EPIPE
		c.writer.wake()
		c.acknowledge()
		c.owe(kindFinish)
	}
	m.unlockAndFlush()
	return c.awaitFinish()
}

// Close ends reads and writes, and waits until the peer's host has what was written,
// so that the program may exit. It does not wait for the peer to read or, with
// [fabric.PausedPeers], to run. After [Config.Linger] it returns a timeout, and
// delivery goes on in the background.
//
// If the link broke and written bytes may not have arrived, the error matches
// [fabric.ErrUndelivered], unless the peer had closed or another call has returned
// the failure.
func (c *Conn) Close() error {
	m := c.m
	m.mu.Lock()
	if c.released {
		m.mu.Unlock()
		return c.error("close", net.ErrClosed)
	}
	c.released = true
	c.shut()
	flushed := m.linger(&c.closer, c.patience(), c.forgotten)
	err := c.report()
	if !flushed {
		c.remote.overdue++
		if c.atRisk() {
			err = c.error("close", errLinger)
		}
	}
	c.excuse()
	m.unlockAndFlush()
	if flushed {
		m.release()
		return err
	}
	go func() {
		m.mu.Lock()
		for !c.forgotten() {
			m.wait(&c.closer)
		}
		c.remote.overdue--
		m.unlockAndFlush()
		m.release()
	}()
	return err
}

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, &c.reader, &c.writer) }

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, &c.reader) }

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.writer) }

func (c *Conn) setDeadline(t time.Time, waiters ...*waiter) error {
	c.m.mu.Lock()
	defer c.m.mu.Unlock()
	if c.closed {
		return c.error("set", net.ErrClosed)
	}
	for _, w := range waiters {
		c.m.setDeadline(w, t)
	}
	return nil
}
