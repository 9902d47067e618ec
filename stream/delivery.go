package stream

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// What becomes of written bytes. That they have left is not enough: a socket drops
// them if its process exits and a credit frame then comes. So the frame that ends a
// stream follows the end of its data's sends, and is Transmitted. Over a provider
// without that flag, a finish is Delivered, a close awaits the peer's reset, and no
// data is injected, since nothing would tell when it had left.
//
// If the link breaks first, the bytes are in doubt when a send of theirs failed or was
// never made, or when the provider says that sends which succeeded fell short.

// briefWait is the time that an end frame gets when the call is not to wait: on a link
// that works, it has then left.
const briefWait = 20 * time.Millisecond

// sendEnd posts the frame that ends a stream. The fence is for injected data.
func (m *Mux) sendEnd(k kind, op fabric.SendOp) error {
	if m.transmits {
		confirmed := op
		confirmed.Flags |= fabric.Transmitted | fabric.Fence
		err := m.ch.Send(nil, confirmed)
		if !errors.Is(err, fabric.ErrInvalid) && !errors.Is(err, fabric.ErrNotSupported) {
			return err
		}
		m.transmits = false // it has requests, and yet not the flag
	}
	if k == kindFinish {
		op.Flags |= fabric.Delivered
	}
	return m.ch.Send(nil, op)
}

// endArrived takes the success of a frame that ends a stream.
func (c *Conn) endArrived(s send) {
	if c.m.transmits {
		c.remote.arrived = max(c.remote.arrived, s.end)
	}
	if c.m.transmits || s.kind == kindFinish {
		c.delivered = true
		c.writer.wake()
	}
}

// patience is how long Close waits. With no bytes at risk, it does not wait for a link
// that other connections have filled. The end of one of those vouches for all before it.
func (c *Conn) patience() time.Duration {
	if c.lost == nil && c.sent == c.written && c.leaving == 0 && c.remote.arrived > c.lastEnd {
		c.delivered = true
	}
	switch {
	case c.atRisk() || !c.m.transmits:
		return c.m.cfg.Linger
	case c.remote.overdue > 0:
		return 0
	}
	return min(c.m.cfg.Linger, briefWait)
}

// acknowledge tells the peer how much was read, in case this program exits next.
func (c *Conn) acknowledge() {
	if limit := c.in.consumed + uint64(c.m.cfg.Window); !c.in.ended && limit > c.in.limit {
		c.in.limit = limit
		c.owe(kindCredit)
	}
}

// atRisk reports whether a loss of the link could be news to the program. Credit is
// a window beyond what the peer has read.
func (c *Conn) atRisk() bool { return !c.delivered && !c.excused && c.credit-c.window < c.written }

// undecided reports whether the connection must stay, to learn what became of its
// bytes. After a loss, the frames that had arrived may still tell.
func (c *Conn) undecided() bool {
	if c.muted {
		return c.lost != nil && c.readErr == nil && c.atRisk()
	}
	return c.unfinished > 0 || c.written > 0 && !c.m.transmits
}

// doubtUnsent precedes the muting of a connection that has failed. A provider without
// Transmitted will not say what fell short, so a confirmation that is due counts too.
func (c *Conn) doubtUnsent() {
	due := !c.m.transmits && !c.muted && (c.closed || c.writeErr != nil)
	c.doubted = c.doubted || c.sent < c.written || c.leaving > 0 || due
}

func (m *Mux) injectFailed(done *fabric.Completion) {
	f, _ := parseFrame(done.Tag, done.Data, done.Size) // the header is this side's own
	if r := m.remotes[done.Peer]; r != nil && f.kind == kindData {
		if c := r.conns[f.id^dialedBit]; c != nil {
			c.doubted = true
		}
	}
}

// linkEnded takes the provider's report of a loss, which follows the failures of sends.
func (m *Mux) linkEnded(peer fabric.Peer, fellShort bool) {
	if r := m.remotes[peer]; r != nil {
		for _, c := range r.lost {
			c.doubted = c.doubted || fellShort
		}
		r.lost = nil
	}
}

// judge notes a loss for Close, when the connection is forgotten.
func (c *Conn) judge() {
	var loss *lossError
	if c.doubted && c.atRisk() && errors.As(c.readErr, &loss) {
		c.unreported = &lossError{loss.errno, fmt.Errorf("%w: %w", fabric.ErrUndelivered, loss.cause)}
		c.m.unreported++
		c.m.lastCut = c.unreported
	}
}

// excuse ends the duty to report a loss.
func (c *Conn) excuse() {
	if c.unreported != nil {
		c.m.unreported--
	}
	c.excused, c.unreported = true, nil
}

// failure is the error of a Read or Write on a connection that has ended.
func (c *Conn) failure(op string, err error) error {
	if err != syscall.EPIPE { //nolint:errorlint // the bare errno follows a close, and tells of no loss
		c.excuse()
	}
	return c.error(op, err)
}

// report returns the loss that the program does not know of, once.
func (c *Conn) report() error {
	err := c.unreported
	if err == nil {
		return nil
	}
	c.excuse()
	return c.error("close", err)
}

// awaitFinish is the wait of CloseWrite. The peer's mux takes frames whether or not
// its program reads, so two sides never wait for each other.
func (c *Conn) awaitFinish() error {
	m, start := c.m, time.Now()
	c.writing.Lock()
	defer c.writing.Unlock()
	m.mu.Lock()
	defer m.unlockAndFlush()

	late, limit, over := c.writer.expired, m.cfg.Linger, false
	if late { // package crypto/tls leaves it so, and a working link should give no timeout
		limit = min(limit, briefWait)
	}
	timer := time.AfterFunc(limit-time.Since(start), func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		over = true
		c.writer.wake()
	})
	defer timer.Stop()
	for !c.delivered && !c.forgotten() && (!c.muted || c.undecided()) {
		switch {
		case c.writer.expired && (over || !late):
			return c.error("close", os.ErrDeadlineExceeded)
		case over:
			return c.error("close", errLinger)
		}
		m.wait(&c.writer)
	}
	return c.report()
}
