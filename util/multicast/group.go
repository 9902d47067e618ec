package multicast

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// A buffer travels in chunks, and a chunk in pieces. A piece is one datagram, whose
// tag is the number of its chunk, and whose data is its offset in that.
const (
	// Two chunks fit in a socket's buffer under Linux's default limits, since nobody reads it between them.
	chunkSize    = 96 << 10
	leastPiece   = 128
	largestPiece = 16 << 10
	maxPieces    = chunkSize / leastPiece
)

// A pieceSet has a bit for each piece of a chunk.
type pieceSet [maxPieces / 8]byte

func (s *pieceSet) has(i int) bool { return s[i/8]>>(i%8)&1 != 0 }

// A chunk is a part of the caller's buffer, and what this member has of it.
type chunk struct {
	number  uint64 // among all of the group's
	data    []byte
	piece   int // bytes in each but the last, as its root has chosen
	missing pieceSet
	left    int // how many those are
}

func (c *chunk) pieces() int { return (len(c.data) + c.piece - 1) / c.piece }

func (c *chunk) at(i int) []byte { return c.data[i*c.piece : min((i+1)*c.piece, len(c.data))] }

// list appends the pieces in a set.
func (c *chunk) list(to [][]byte, set *pieceSet) [][]byte {
	for i := range c.pieces() {
		if set.has(i) {
			to = append(to, c.at(i))
		}
	}
	return to
}

// take stores a datagram's payload, if that is a missing piece.
func (c *chunk) take(offset uint64, payload []byte) {
	i := int(min(offset/uint64(c.piece), maxPieces))
	if i < c.pieces() && c.missing.has(i) && offset%uint64(c.piece) == 0 && len(payload) == len(c.at(i)) {
		copy(c.at(i), payload)
		c.missing[i/8] &^= 1 << (i % 8)
		c.left--
	}
}

// A group is a member's datagram endpoint. Its queue has manual progress, so it
// costs nothing between collectives, and touches no buffer between calls.
type group struct {
	cq        fabric.CQ
	addresses fabric.AddressVector
	ep        fabric.Endpoint
	sends     fabric.Request
	peer      fabric.Peer
	piece     int

	slots []byte              // for the receives, whose contexts are offsets in it
	early []fabric.Completion // of later chunks, which keep their slots
	batch [64]fabric.Completion
}

func (g *group) open(domain fabric.Domain, name fabric.Name, piece int) (err error) {
	if g.cq, err = domain.OpenCQ(fabric.CQConfig{ManualProgress: true, Size: 4 * maxPieces}); err != nil {
		return err
	}
	if g.addresses, err = domain.OpenAddressVector(); err != nil {
		return err
	}
	if g.ep, err = domain.OpenEndpoint(fabric.EndpointConfig{CQ: g.cq, Addresses: g.addresses, Datagram: true}); err != nil {
		return err
	}
	if g.sends, err = g.ep.NewRequest(); err != nil {
		return err
	}
	g.piece, g.slots = piece, make([]byte, 3*chunkSize/piece*piece)
	for at := 0; at < len(g.slots) && err == nil; at += piece {
		err = g.listen(uint64(at))
	}
	if err == nil {
		g.peer, err = g.ep.Join(name)
	}
	return err
}

func (g *group) listen(slot uint64) error {
	return g.ep.Recv(g.slots[slot:][:g.piece], fabric.RecvOp{Ignore: ^uint64(0), Context: slot})
}

// send multicasts a chunk. A piece that cannot leave now is lost, like any other.
func (g *group) send(c *chunk, piece int) (err error) {
	c.piece, c.missing, c.left = piece, pieceSet{}, 0
	for i := 0; i < c.pieces() && err == nil; i++ {
		err = g.ep.Send(c.at(i), fabric.SendOp{To: g.peer, Tag: c.number, Data: uint64(i * c.piece), Flags: fabric.More, Request: g.sends})
	}
	err = errors.Join(err, g.ep.Progress())
	g.sends.Cancel()
	_, _ = g.sends.Wait(context.Background())
	return err
}

// collect fills in what has come of a chunk that has been sent. Word of that may
// have passed the pieces, so it goes on until none has come for a while.
func (g *group) collect(c *chunk, quiet time.Duration) error {
	c.missing, c.left = pieceSet{}, c.pieces()
	for i := range c.left {
		c.missing[i/8] |= 1 << (i % 8)
	}
	early := g.early
	g.early = early[:0]
	err := g.sort(c, early)
	for heard, last := time.Now(), false; c.left > 0 && !last && err == nil; {
		left := c.left
		last = time.Since(heard) > quiet // before the look, in case this thread has had to wait
		if err = g.drain(c); c.left < left {
			heard, last = time.Now(), false
		}
	}
	return err
}

// drain takes all that has come, short of a flood.
func (g *group) drain(c *chunk) error {
	err := g.ep.Progress()
	for n, reads := 1, 0; n > 0 && reads < maxPieces && err == nil; reads++ {
		if n, err = g.cq.Read(g.batch[:]); err == nil {
			err = g.sort(c, g.batch[:n])
		}
	}
	return err
}

func (g *group) sort(c *chunk, arrivals []fabric.Completion) error {
	for _, a := range arrivals {
		switch {
		case a.Err != nil: // its root's pieces are larger than this member's
		case a.Tag == c.number:
			c.take(a.Data, g.slots[a.Context:][:a.Len])
		case a.Tag > c.number && len(g.early)*g.piece < 2*chunkSize:
			g.early = append(g.early, a)
			continue
		}
		if err := g.listen(a.Context); err != nil {
			return err
		}
	}
	return nil
}

func (g *group) close() error {
	var errs []error
	for _, part := range []io.Closer{g.ep, g.addresses, g.cq} {
		if part != nil {
			errs = append(errs, part.Close())
		}
	}
	return errors.Join(errs...)
}
