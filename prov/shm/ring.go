package shm

import (
	"cmp"
	"fmt"
	"math/bits"
	"sync/atomic"

	"github.com/weft-fabric/weft/fabric"
)

// A ring carries one direction of a link's stream, as records. A record is a
// slot, which is a pair of cache lines and holds its first bytes, and perhaps more bytes
// in the data area, where each record's follow those of the one before.
//
// The writer publishes a record by an atomic store to its slot's head, and the
// reader releases records by an atomic store to consumed. No other byte is
// touched by both sides without one of those between. The peer may write
// anything anywhere, so each side keeps its own positions and checks what it reads.

const (
	lineSize   = 64
	slotSize   = 2 * lineSize
	inlineSize = slotSize - 8

	// A small frame has a slot to itself, with its header packed so that 32 bytes of
	// payload still fit in the first line: the lower halves of its first and last
	// words, and then the other two.
	frameHeader  = 32
	packedHeader = 24
	packed       = 1 << 31 // in a slot's head
	apart        = 128     // between words that different sides write: processors fetch lines in pairs

	// The reader's processor prefetches past the end of a record. A gap there
	// keeps it from taking the lines that the writer has warmed for the next.
	gapSize    = 4 << 10
	gapFollows = 1 << 7 // in a slot's head

	minSlots, maxSlots = 2, 4096
	minData, maxData   = 4 << 10, 4 << 20

	fullLinks = 8

	chunkSize = 16 << 10 // of a record, so that the reader copies one while the writer copies the next
)

type slot struct {
	head   atomic.Uint64 // the record's number from 1, <<32 | its bytes in the data area, <<8 | gapFollows | in the slot; or packed
	inline [inlineSize]byte
}

// A geometry is the size of a link's rings. Both are powers of two.
type geometry struct {
	slots, data int
}

func geometryFor(cfg fabric.EndpointConfig) geometry {
	fit := func(n, least, most int) int { return 1 << bits.Len(uint(min(max(n, least), most)-1)) }
	return geometry{fit(cfg.Depth, minSlots, maxSlots), fit(cmp.Or(cfg.LinkBuffer, cfg.Window), minData, maxData)}
}

// shared returns the geometry of one link among so many, which share the memory of
// fullLinks. So a host's memory grows with its processes, and not with their pairs,
// until the rings are a sixteenth of their full size.
func (g geometry) shared(links int) geometry {
	halvings := min(bits.Len(uint(max(links-1, 0)/fullLinks)), 4)
	return geometry{max(g.slots>>halvings, min(g.slots, 32)), max(g.data>>halvings, minData)}
}

func (g geometry) valid() bool {
	return g == geometryFor(fabric.EndpointConfig{Depth: g.slots, Window: g.data})
}

func (g geometry) slotBytes() int { return max(g.slots*slotSize, pageSize) }

// size is that of the segment: a page of control words, and the two rings.
func (g geometry) size() int { return pageSize + 2*(g.slotBytes()+g.data) }

type ring struct {
	slots []slot
	data  []byte
	// Positions count for ever, and wrap.
	slotPos, dataPos   uint32
	slotSeen, dataSeen uint32 // as last put in, or taken from, consumed

	consumed     *atomic.Uint64 // slots<<32 | bytes
	readerAsleep *atomic.Uint64 // set by the reader, and cleared by whoever wakes it
	writerAsleep *atomic.Uint64 // likewise, for a writer that waits for room

	// The reader's slotPos. The writer looks only once the reader has gone, so the line
	// stays in the reader's cache, and the store need not be atomic.
	lastRead *uint32
}

// The control page has four words for each ring, and then the offers of each side.
const (
	ringControl = 4 * apart
	offersStart = 2 * ringControl
)

// ring returns direction 0, from the dialer, or 1.
func (g geometry) ring(mem []byte, direction int) ring {
	control := direction * ringControl
	own := mem[pageSize+direction*(g.slotBytes()+g.data):]
	return ring{
		slots: slotsIn(own)[:g.slots], data: own[g.slotBytes():][:g.data],
		consumed: word(mem, control), readerAsleep: word(mem, control+apart), writerAsleep: word(mem, control+2*apart),
		lastRead: plainWord(mem, control+3*apart),
	}
}

func (r *ring) slot() *slot { return &r.slots[int(r.slotPos)&(len(r.slots)-1)] }

func roundToLine(n int) uint32 { return uint32(n+lineSize-1) &^ (lineSize - 1) }

// claim reports whether a sleeper's flag was set, and clears it.
func claim(flag *atomic.Uint64) bool { return flag.Load() != 0 && flag.Swap(0) != 0 }

var errScribbled = fmt.Errorf("%w: the shared ring is damaged", fabric.ErrProtocol)

// The writer's side.

func (r *ring) slotFree() bool { return int(r.slotPos-r.slotSeen) < len(r.slots) }
func (r *ring) dataFree() int  { return len(r.data) - int(r.dataPos-r.dataSeen) }

// room returns the free bytes at the writer's position, at most n.
func (r *ring) room(n int) []byte {
	area := r.data[int(r.dataPos)&(len(r.data)-1):]
	return area[:min(len(area), r.dataFree(), n)]
}

// refresh learns how far the reader has come, and reports whether a record fits.
func (r *ring) refresh() (room bool, err error) {
	v := r.consumed.Load()
	slots, data := uint32(v>>32), uint32(v)
	if slots-r.slotSeen > r.slotPos-r.slotSeen || data-r.dataSeen > r.dataPos-r.dataSeen || data%lineSize != 0 {
		return false, errScribbled
	}
	r.slotSeen, r.dataSeen = slots, data
	return r.slotFree() && r.dataFree() > 0, nil
}

func (r *ring) publish(s *slot, inline, data int) {
	r.slotPos++
	r.dataPos += roundToLine(data)
	announce(&s.head, uint64(r.slotPos)<<32|uint64(data)<<8|uint64(inline))
}

// A source is the bytes that are left to write.
type source struct {
	first []byte // empty at the end
	rest  [][]byte
}

func (src *source) skip(n int) {
	if src.first = src.first[n:]; len(src.first) == 0 && len(src.rest) > 0 {
		src.first, src.rest = src.rest[0], src.rest[1:]
	}
}

// write publishes one record if there is room, and returns its length.
func (r *ring) write(src *source) (int, error) {
	if !r.slotFree() || r.dataFree() < min(chunkSize, len(r.data)) {
		if room, err := r.refresh(); !room {
			return 0, err
		}
	}
	// A header goes in the slot, unless its whole frame fits in one record: the
	// engine is quicker with that in one piece. The slot is written last, since
	// the reader is watching it.
	var head []byte
	if len(src.first) <= inlineSize && (len(src.rest) != 1 || len(src.first)+len(src.rest[0]) > chunkSize) {
		head = src.first
		src.skip(len(head))
	}
	area := r.room(chunkSize)
	if len(src.first) <= pageSize/4 {
		r.warmSlot() // or the processor would ask for it only when it has the data's lines
	}
	data := 0
	for len(src.first) > 0 && data < len(area) && (data < pageSize || len(src.first) > inlineSize) {
		n := copy(area[data:], src.first)
		src.skip(n)
		data += n
	}
	s := r.slot()
	inline := copy(s.inline[:], head)
	if len(src.first) == 0 && data > pageSize/8 && len(r.room(maxData)) >= int(roundToLine(data))+gapSize {
		inline |= gapFollows
		r.dataPos += gapSize
	}
	r.publish(s, inline, data)
	return len(head) + data, nil
}

// warm takes ownership of the lines that the next n bytes will go to, by writing to them.
// Done while idle, it leaves a message only the reader's cache misses.
func (r *ring) warm(n int) {
	area := r.room(n)
	for i := 0; i < len(area); i += lineSize {
		area[i] = 0
	}
}

// askFor only asks for those lines, so it holds nothing up. A processor may drop the request.
func (r *ring) askFor(n int) { prefetchToWrite(r.room(n)) }

// warmSlot is askFor for the next slot. The peer is watching it and will soon take it
// back, so it is for when the peer is busy, or awaits an answer that is about to leave.
func (r *ring) warmSlot() { prefetchToWrite(r.slot().inline[:1]) }

// warmLaterSlot is askFor for a slot that the peer does not watch yet, and holds only from the last lap.
func (r *ring) warmLaterSlot() {
	prefetchToWrite(r.slots[int(r.slotPos+2)&(len(r.slots)-1)].inline[:])
}

// unread counts the bytes of the stream that a reader which has gone had not taken.
func (r *ring) unread() (n int) {
	for back := range min(r.slotPos-*r.lastRead, uint32(len(r.slots))) {
		head := uint32(r.slots[int(r.slotPos-1-back)&(len(r.slots)-1)].head.Load())
		if head&packed != 0 {
			n += frameHeader + int(uint8(head))
		} else {
			n += int(head>>8) + int(uint8(head)&^gapFollows)
		}
	}
	return n
}

// The reader's side.

// nextPacked takes the next record if it is a packed frame, and returns its slot and
// the length of its payload.
func (r *ring) nextPacked() (s *slot, size int) {
	s = r.slot()
	n := s.head.Load() - (uint64(r.slotPos+1)<<32 | packed)
	if n > inlineSize-packedHeader {
		return nil, 0
	}
	r.slotPos++
	*r.lastRead = r.slotPos
	return s, int(n)
}

// next returns the two parts of any other record, which stay valid until release.
// The ring must not be quiet.
func (r *ring) next() (inline, data []byte, err error) {
	s := r.slot()
	head := s.head.Load()
	data = r.data[int(r.dataPos)&(len(r.data)-1):]
	inlineLen, dataLen, gap := int(uint8(head)&^gapFollows), int(uint32(head)>>8), 0
	if head&gapFollows != 0 {
		gap = gapSize
	}
	if uint32(head>>32) != r.slotPos+1 || inlineLen > inlineSize || dataLen+gap > len(data) || inlineLen+dataLen == 0 {
		return nil, nil, errScribbled
	}
	r.slotPos++
	*r.lastRead = r.slotPos
	r.dataPos += roundToLine(dataLen + gap)
	return s.inline[:inlineLen], data[:dataLen], nil
}

// prefetchNext asks for the start of the next record's data, if that has been written.
func (r *ring) prefetchNext() {
	if head := r.slot().head.Load(); uint32(head>>32) == r.slotPos+1 && head&packed == 0 {
		data := r.data[int(r.dataPos)&(len(r.data)-1):]
		prefetch(data[:min(len(data), int(uint32(head)>>8), prefetchSize)])
	}
}

// releaseDue waits for an eighth of the ring, so that a small message moves no
// line but its own.
func (r *ring) releaseDue() bool {
	return int(r.slotPos-r.slotSeen) >= len(r.slots)/8 || int(r.dataPos-r.dataSeen) >= len(r.data)/8
}

// release gives the records back, and reports whether the writer needs waking.
func (r *ring) release() bool {
	r.slotSeen, r.dataSeen = r.slotPos, r.dataPos
	announce(r.consumed, uint64(r.slotPos)<<32|uint64(r.dataPos))
	return claim(r.writerAsleep)
}

// quiet reports whether the next slot is as the last lap left it: there is
// neither a record nor damage to look at.
func (r *ring) quiet() bool {
	head := r.slot().head.Load()
	return uint32(head>>32) == r.slotPos+1-uint32(len(r.slots)) || head == 0
}
