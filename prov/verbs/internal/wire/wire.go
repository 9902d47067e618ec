// Package wire encodes what the two sides of a verbs link tell each other,
// apart from the stream itself. Numbers are little-endian.
package wire

import "encoding/binary"

var le = binary.LittleEndian

// Version is that of everything in this package.
const Version = 2

// A link starts with FirstCredits receive buffers on each side, of the size SmallBuffer.
const (
	FirstCredits = 8
	SmallBuffer  = 1024
)

// A Refusal is why a listener turned a connection down.
type Refusal uint8

// The refusals.
const (
	WrongVersion Refusal = iota + 1
	NoResources
	LocalOnly
	Busy // as for a full backlog
)

// A Hello is the private data of a connection request, and of its answer.
type Hello struct {
	Version uint8
	Refusal Refusal
	Buffer  uint16 // the size of the sender's large receive buffers
	// The rest is missing in version 1.
	Scopes    [2]uint32 // of the regions that the link reaches: its endpoint's, and its domain's
	BeaconKey uint32    // for a byte that can always be read
	Beacon    uint64
}

const (
	magic     = "weft"
	helloSize = 28
)

// Bytes encodes h.
func (h Hello) Bytes() []byte {
	b := le.AppendUint16(append([]byte(magic), h.Version, byte(h.Refusal)), h.Buffer)
	b = le.AppendUint32(le.AppendUint32(b, h.Scopes[0]), h.Scopes[1])
	return le.AppendUint64(le.AppendUint32(b, h.BeaconKey), h.Beacon)
}

// ParseHello ignores what follows the hello, since the connection manager pads it.
func ParseHello(b []byte) (Hello, bool) {
	if len(b) < 8 || string(b[:4]) != magic {
		return Hello{}, false
	}
	h := Hello{Version: b[4], Refusal: Refusal(b[5]), Buffer: le.Uint16(b[6:])}
	if h.Version != Version {
		return h, true
	}
	if len(b) < helloSize {
		return Hello{}, false
	}
	h.Scopes, h.BeaconKey, h.Beacon = [2]uint32{le.Uint32(b[8:]), le.Uint32(b[12:])}, le.Uint32(b[16:]), le.Uint64(b[20:])
	return h, true
}

// Usable reports whether a link can be made with h's sender.
func (h Hello) Usable() bool {
	return h.Version == Version && h.Refusal == 0 && h.Buffer >= SmallBuffer
}

// Flags are those of a [Header].
type Flags uint8

// The flags.
const (
	IsControl Flags = 1 << iota // a [Control] follows, in place of the stream's bytes
	Hungry                      // the sender could use more buffers, or larger ones
	Recall                      // use up the credits for large buffers, which others need
	Open                        // the sender's beacon may be read from now on
	Invite                      // ask for a lane, since the sender has messages to offer
)

// A Header starts each send.
type Header struct {
	Flags Flags
	// Credits is the number of receive buffers that the sender has newly posted. Large
	// has a bit for each, from the lowest.
	Credits uint8
	Large   uint16
}

// HeaderSize is the length of an encoded Header, and MaxCredits the most that one grants.
const (
	HeaderSize = 4
	MaxCredits = 16
)

// Put encodes h.
func (h Header) Put(b []byte) {
	le.PutUint32(b, uint32(h.Flags)|uint32(h.Credits)<<8|uint32(h.Large)<<16)
}

// ParseHeader decodes the start of b.
func ParseHeader(b []byte) (Header, bool) {
	if len(b) < HeaderSize {
		return Header{}, false
	}
	h := Header{Flags: Flags(b[0]), Credits: b[1], Large: le.Uint16(b[2:])}
	return h, h.Flags < Invite<<1 && h.Credits <= MaxCredits && h.Large>>h.Credits == 0
}

// A Step is what a [Control] says.
type Step uint8

// The steps.
const (
	Ask      Step = iota // for a queue pair to aim remote accesses at
	Answer               // with one
	Refuse               // there is no room for one
	Farewell             // the link is closing, and Board counts the bytes of the stream that had come
)

// A Control sets up a lane, or ends a link.
type Control struct {
	Step     Step
	Reads    uint8 // in flight at once, 1 or more
	QP, PSN  uint32
	BoardKey uint32 // in an answer
	Board    uint64
}

// ControlSize is the length of an encoded Control.
const ControlSize = 22

// Append encodes c.
func (c Control) Append(b []byte) []byte {
	b = le.AppendUint32(le.AppendUint32(append(b, byte(c.Step), c.Reads), c.QP), c.PSN)
	return le.AppendUint64(le.AppendUint32(b, c.BoardKey), c.Board)
}

// ParseControl decodes a Control.
func ParseControl(b []byte) (Control, bool) {
	if len(b) != ControlSize || Step(b[0]) > Farewell || b[1] == 0 {
		return Control{}, false
	}
	return Control{
		Step: Step(b[0]), Reads: b[1], QP: le.Uint32(b[2:]), PSN: le.Uint32(b[6:]),
		BoardKey: le.Uint32(b[10:]), Board: le.Uint64(b[14:]),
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
	// that have had that place. A region has no place, and its ID is one of [Hello.Scopes].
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
