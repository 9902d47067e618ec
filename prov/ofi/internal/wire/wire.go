// Package wire has the formats of the ofi transport: packets, which travel over libfabric,
// and notes, which travel over a link's TCP connection. All numbers are little-endian.
package wire

import "encoding/binary"

var le = binary.LittleEndian

// HeaderSize is that of a packet's [Header].
const HeaderSize = 24

// A Kind says what follows a header.
type Kind uint8

// The kinds of packet. Only the first two have a number.
const (
	Bytes    Kind = iota // of the engine's stream
	Controls             // one or more
	Ack                  // nothing
	WantAck              // nothing, and an Ack is to come back soon
)

// A Header starts each packet.
type Header struct {
	Token uint64 // from the receiver's hello
	Seq   uint32 // the number of those before it
	Ack   uint32 // the number that its sender has taken, in order
	Kind  Kind
}

// Put writes the header.
func (h Header) Put(b []byte) {
	le.PutUint64(b, h.Token)
	le.PutUint32(b[8:], h.Seq)
	le.PutUint32(b[12:], h.Ack)
	le.PutUint64(b[16:], uint64(h.Kind))
}

// ParseHeader reads that of a packet.
func ParseHeader(b []byte) (h Header, ok bool) {
	if len(b) < HeaderSize || le.Uint64(b[16:]) > uint64(WantAck) {
		return Header{}, false
	}
	return Header{le.Uint64(b), le.Uint32(b[8:]), le.Uint32(b[12:]), Kind(b[16])}, true
}

// Slots is the number of transfers that each side of a link may have open.
const Slots = 64

// A Step is one move in the dialogue about a transfer:
//
//	Ask --> Refuse
//	    --> Grant, if it is Lasting
//	    --> Grant --> reads or writes --> Finish --> Verdict
type Step uint8

// The steps. The last two are about no one transfer.
const (
	Ask     Step = iota // for the Rights on the offer or region ID
	Refuse              // to grant them
	Grant               // with the Start, Key, Length and Rights of the memory
	Finish              // the reads or writes have ended
	Verdict             // the target has taken note; with OK, the offer still stood
	Forget              // the lasting grant of ID
	Window              // Name is that of the endpoint that serves grants now; with none, the last has closed
)

// Flags qualify a step.
type Flags uint8

// The flags.
const (
	Read, Write Flags = 1, 2 // rights
	OK          Flags = 4    // of Finish and Verdict
	Unsettled   Flags = 8    // of Finish: some requests may still be under way
	Lasting     Flags = 16   // of Grant
	NeedsWindow Flags = 32   // of Ask
)

// A Control is one step.
type Control struct {
	Step                   Step
	Flags                  Flags
	Slot                   uint8
	ID, Start, Key, Length uint64
	Name                   string
}

const (
	controlSize = 37
	maxName     = 256
)

// Size is the number of bytes that Append adds.
func (c *Control) Size() int { return controlSize + len(c.Name) }

// Append encodes c.
func (c *Control) Append(b []byte) []byte {
	b = append(b, byte(c.Step), byte(c.Flags), c.Slot)
	for _, word := range [...]uint64{c.ID, c.Start, c.Key, c.Length} {
		b = le.AppendUint64(b, word)
	}
	return append(le.AppendUint16(b, uint16(len(c.Name))), c.Name...)
}

// ParseControl reads the first of b.
func ParseControl(b []byte) (c Control, ok bool) {
	if len(b) < controlSize || Step(b[0]) > Window || b[2] >= Slots {
		return Control{}, false
	}
	n := int(le.Uint16(b[controlSize-2:]))
	if n > maxName || len(b) < controlSize+n {
		return Control{}, false
	}
	return Control{Step(b[0]), Flags(b[1]), b[2], le.Uint64(b[3:]), le.Uint64(b[11:]), le.Uint64(b[19:]), le.Uint64(b[27:]), string(b[controlSize:][:n])}, true
}

// A key names an offer or a region. Its first byte sets it apart from other transports'.
const keyMark = 'o'

// AppendKey encodes the key of an ID.
func AppendKey(b []byte, id uint64) []byte { return le.AppendUint64(append(b, keyMark), id) }

// ParseKey returns the ID in a key.
func ParseKey(b []byte) (id uint64, ok bool) {
	if len(b) != 9 || b[0] != keyMark {
		return 0, false
	}
	return le.Uint64(b[1:]), true
}
