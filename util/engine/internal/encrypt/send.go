package encrypt

import (
	"math"
	"slices"
)

const (
	// batch is the plaintext for one call of the medium. The peer opens one while this side seals the next.
	// The first is small, since the peer has nothing to do until it comes.
	batch      = 8 * maxRecord
	firstBatch = 2 * maxRecord
	// joinLimit is the largest piece that shares a record with others, at the cost of a copy.
	joinLimit = 4 << 10
	// bufferSize holds a batch, with what TLS adds.
	bufferSize   = batch + maxRecord
	spareBuffers = 4
	// firstTrim is the number of sent records at which those that have arrived are first forgotten.
	firstTrim = 256
	// maxOwed bounds TLS's own answers, to a peer that asks for new keys and does not read.
	maxOwed = 64
)

// A Medium carries a session's records. Its methods are those of the engine's Link and Tracker.
type Medium interface {
	Send(pieces [][]byte) int
	Outstanding() int
}

// A record is the sizes of one, on the medium and before. One that is TLS's own has no plaintext.
type record struct{ sealed, plain uint16 }

// output is what has been sealed. A byte counts as sent only when the medium has its whole
// record, since the peer can do nothing with less.
type output struct {
	medium  Medium
	blocked bool

	buf   []byte // from a record's start, or nil if the medium has all
	given int    // of buf
	// records[:sent] are with the medium, which also has partial bytes of the next. The rest are in buf.
	records       []record
	sent, partial int
	trimAt        int

	sealing int // of the plaintext that crypto/tls is writing, what has not come out yet
	ahead   int // plaintext that is sealed, and that Send has not reported as taken
	taken   int // the part of it that the medium has
	owed    int // TLS's own records, since buf was empty
}

// Attach gives the session its medium, and the end of the handshake if the medium has fallen short of that.
func (s *Session) Attach(m Medium, unsent []byte) {
	s.out.medium, s.out.trimAt, s.out.blocked = m, firstTrim, len(unsent) > 0
	for part := range slices.Chunk(unsent, maxRecord) {
		s.queue(part)
	}
}

// Send is that of a link, with one more rule: the bytes that it has not taken must come
// first in the next call, since some may be sealed already.
func (s *Session) Send(pieces [][]byte) (n int) {
	out := &s.out
	total := 0
	for _, p := range pieces {
		total += len(p)
	}
	at := cursor{pieces: pieces}
	at.skip(min(out.ahead, total))
	for size := firstBatch; !out.blocked && out.taken < total; size = min(2*size, batch) {
		if out.ahead == out.taken && !s.seal(&at, size) {
			break
		}
		s.Flush()
	}
	n = min(out.taken, total)
	out.taken -= n
	out.ahead -= n
	return n
}

// A cursor is a place in a list of pieces.
type cursor struct {
	pieces [][]byte
	offset int
}

func (c *cursor) skip(n int) {
	for c.offset += n; len(c.pieces) > 0 && c.offset >= len(c.pieces[0]); c.pieces = c.pieces[1:] {
		c.offset -= len(c.pieces[0])
	}
}

// seal encrypts the next batch. It fails only after Receive has.
func (s *Session) seal(at *cursor, size int) bool {
	joined := s.buffers.joined[:0]
	for room := size; room > 0 && len(at.pieces) > 0; {
		piece := at.pieces[0][at.offset:]
		alone := len(piece) > joinLimit || len(at.pieces) == 1 && len(joined) == 0
		if alone || len(joined)+len(piece) > cap(joined) {
			if !s.write(joined) {
				return false
			}
			joined = joined[:0]
		}
		if !alone {
			joined = append(joined, piece...)
		} else if piece = piece[:min(len(piece), (room+maxRecord-1)/maxRecord*maxRecord)]; !s.write(piece) {
			return false
		}
		at.skip(len(piece))
		room -= len(piece)
	}
	return s.write(joined)
}

func (s *Session) write(plain []byte) bool {
	if len(plain) == 0 {
		return true
	}
	s.out.sealing = len(plain)
	_, err := s.conn.Write(plain)
	s.out.sealing = 0
	return err == nil
}

// queue takes one record from crypto/tls, which fills each as far as it can.
func (s *Session) queue(sealed []byte) {
	out, spare := &s.out, &s.buffers.spare
	if last := len(*spare) - 1; out.buf == nil && last >= 0 {
		out.buf, *spare = (*spare)[last], (*spare)[:last]
	} else if out.buf == nil {
		out.buf = make([]byte, 0, bufferSize)
	}
	plain := min(out.sealing, maxRecord)
	if plain == 0 {
		out.owed++
	}
	out.sealing -= plain
	out.ahead += plain
	out.buf = append(out.buf, sealed...)
	out.records = append(out.records, record{uint16(len(sealed)), uint16(plain)})
}

// Owes reports whether records wait that are TLS's own, with none of the caller's among them.
func (s *Session) Owes() bool { return s.out.buf != nil && s.out.ahead == s.out.taken }

// Flooded reports whether the peer asks for more answers than it reads.
func (s *Session) Flooded() bool { return s.out.owed > maxOwed }

// Writable says that the medium may take more, after it has fallen short.
func (s *Session) Writable() { s.out.blocked = false }

// Flush offers the medium what is sealed.
func (s *Session) Flush() {
	out, b := &s.out, s.buffers
	if out.blocked || out.buf == nil {
		return
	}
	if out.sent >= out.trimAt {
		out.trim()
	}
	b.offer[0] = out.buf[out.given:]
	n := out.medium.Send(b.offer[:])
	b.offer[0] = nil
	out.given += n
	for out.partial += n; out.sent < len(out.records) && out.partial >= int(out.records[out.sent].sealed); out.sent++ {
		out.partial -= int(out.records[out.sent].sealed)
		out.taken += int(out.records[out.sent].plain)
	}
	if out.blocked = out.given < len(out.buf); out.blocked {
		return
	}
	if len(b.spare) < spareBuffers {
		b.spare = append(b.spare, out.buf[:0])
	}
	out.buf, out.given, out.owed = nil, 0, 0
}

// onTheWay returns the first of the sent records that has not wholly arrived, and the
// bytes before all that are remembered that have not either.
func (out *output) onTheWay() (first, beyond int) {
	left := out.medium.Outstanding() - out.partial
	for first = out.sent; first > 0 && left > 0; first-- {
		left -= int(out.records[first-1].sealed)
	}
	return first, max(left, 0)
}

func (out *output) trim() {
	first, beyond := out.onTheWay()
	if beyond > 0 { // the medium cannot tell
		first = out.sent
	}
	out.records = slices.Delete(out.records, 0, first)
	out.sent -= first
	out.trimAt = max(firstTrim, 2*out.sent)
	if cap(out.records) > 4*out.trimAt {
		out.records = slices.Clone(out.records)
	}
}

// Outstanding counts the last bytes that Send has taken whose records have not wholly arrived.
func (s *Session) Outstanding() (n int) {
	out := &s.out
	first, beyond := out.onTheWay()
	for _, r := range out.records[first:out.sent] {
		n += int(r.plain)
	}
	if beyond > 0 { // it may end inside a record
		n += min(beyond, math.MaxInt-n-maxRecord) + maxRecord
	}
	return max(n-out.taken, 0)
}
