// Package wire encodes what the two sides of a verbs link tell each other,
// apart from the stream itself. Numbers are little-endian.
package wire

import "encoding/binary"

var le = binary.LittleEndian

// Version is that of everything in this package.
const Version = 1

// MinBuffer is the least size of a receive buffer.
const MinBuffer = 256

// A Refusal is why a listener turned a connection down.
type Refusal uint8

// The refusals.
const (
	WrongVersion Refusal = iota + 1
	NoResources
	LocalOnly
)

// A Hello is the private data of a connection request, and of its answer.
type Hello struct {
	Version uint8
	Refusal Refusal
	Buffer  uint16 // the size of the sender's receive buffers
	Boards  bool   // the sender knows of boards; an older one leaves padding here
}

const magic = "weft"

// Bytes encodes h.
func (h Hello) Bytes() []byte {
	return append(le.AppendUint16(append([]byte(magic), h.Version, byte(h.Refusal)), h.Buffer), bit(h.Boards))
}

func bit(set bool) byte {
	if set {
		return 1
	}
	return 0
}

// ParseHello ignores what follows the hello, since the connection manager pads it.
func ParseHello(b []byte) (Hello, bool) {
	if len(b) < 8 || string(b[:4]) != magic {
		return Hello{}, false
	}
	return Hello{Version: b[4], Refusal: Refusal(b[5]), Buffer: le.Uint16(b[6:]), Boards: len(b) > 8 && b[8]&1 != 0}, true
}

// Usable reports whether a link can be made with h's sender.
func (h Hello) Usable() bool { return h.Version == Version && h.Refusal == 0 && h.Buffer >= MinBuffer }

// A Control sets up a lane: it asks for a queue pair to aim remote accesses at,
// or answers with one.
type Control struct {
	Answer    bool
	Board     bool  // the beacon is the start of a board; only for a peer that knows of them
	Reads     uint8 // in flight at once, 1 or more
	QP, PSN   uint32
	BeaconKey uint32 // in an answer: a byte that can always be read
	Beacon    uint64
}

// ControlSize is the length of an encoded Control.
const ControlSize = 22

// Append encodes c.
func (c Control) Append(b []byte) []byte {
	b = le.AppendUint32(le.AppendUint32(append(b, bit(c.Answer)|bit(c.Board)<<1, c.Reads), c.QP), c.PSN)
	return le.AppendUint64(le.AppendUint32(b, c.BeaconKey), c.Beacon)
}

// ParseControl decodes a Control.
func ParseControl(b []byte) (Control, bool) {
	if len(b) != ControlSize || b[0] > 3 || b[1] == 0 {
		return Control{}, false
	}
	return Control{
		Answer: b[0]&1 != 0, Board: b[0]&2 != 0, Reads: b[1], QP: le.Uint32(b[2:]), PSN: le.Uint32(b[6:]),
		BeaconKey: le.Uint32(b[10:]), Beacon: le.Uint64(b[14:]),
	}, true
}

// A Span is registered memory, as a device names it.
type Span struct {
	Addr, Len uint64
	RKey      uint32
}

// MaxSpans is as many as fit in the engine's longest key.
const MaxSpans = 3

const spanSize = 20

// lenBits is the width of a span's length. A key's Place lies above that of its first.
const lenBits = 48

// A Key names an offer or a registration: its spans, end to end.
type Key struct {
	// Place is an offer's place on the receiver's board, from 1, and ID counts the offers
	// that have had that place. With no place, ID is for the key's maker to find it again.
	Place uint16
	ID    uint32
	Count int
	Spans [MaxSpans]Span
}

// Append encodes k.
func (k *Key) Append(b []byte) []byte {
	b = le.AppendUint32(b, k.ID)
	for i, s := range k.Spans[:k.Count] {
		if i == 0 {
			s.Len |= uint64(k.Place) << lenBits
		}
		b = le.AppendUint32(le.AppendUint64(le.AppendUint64(b, s.Addr), s.Len), s.RKey)
	}
	return b
}

// Parse decodes b into k. No span of a valid key is empty or wraps round, and nor does their sum.
func (k *Key) Parse(b []byte) bool {
	count := (len(b) - 4) / spanSize
	if count < 1 || count > MaxSpans || len(b) != 4+count*spanSize {
		return false
	}
	*k = Key{ID: le.Uint32(b), Count: count}
	for i := range count {
		b := b[4+i*spanSize:]
		s := Span{Addr: le.Uint64(b), Len: le.Uint64(b[8:]), RKey: le.Uint32(b[16:])}
		if i == 0 {
			k.Place, s.Len = uint16(s.Len>>lenBits), s.Len&(1<<lenBits-1)
		}
		if s.Len == 0 || s.Len >= 1<<lenBits || s.Addr+s.Len < s.Addr {
			return false
		}
		k.Spans[i] = s
	}
	return true
}

// Holds reports whether k has n bytes from offset.
func (k *Key) Holds(offset, n uint64) bool {
	var total uint64
	for _, s := range k.Spans[:k.Count] {
		total += s.Len
	}
	return offset <= total && n <= total-offset
}

// At returns the rest of the span that offset is in, or an empty one.
func (k *Key) At(offset uint64) Span {
	for _, s := range k.Spans[:k.Count] {
		if offset < s.Len {
			return Span{Addr: s.Addr + offset, Len: s.Len - offset, RKey: s.RKey}
		}
		offset -= s.Len
	}
	return Span{}
}
