// Package wire is the protocol's frames as bytes. docs/protocol.md describes them.
package wire

import "encoding/binary"

var le = binary.LittleEndian

// Limits that are part of the protocol.
const (
	HeaderSize  = 32
	MaxChannels = 4096
	MaxKey      = 64                         // bytes in the key of an offer
	MaxAtomic   = 8192                       // bytes in the operand of an atomic
	MaxControl  = atomicPrefix + 2*MaxAtomic // the largest payload that is not a message's or a transfer's
)

// A Kind says what a frame is.
type Kind uint8

// The kinds of frame. Each has a constructor, which names its fields.
const (
	KindEager Kind = iota + 1
	KindAnnounce
	KindFetch
	KindData
	KindDone
	KindWithdraw
	KindCredit
	KindRead
	KindWrite
	KindWriteData
	KindAtomic
	KindTouch
	KindGoodbye
	KindAbort   // from version 2 on
	KindPutBack // likewise
)

// Flags modify a frame.
type Flags uint8

// The flags, and the frames that they are for.
const (
	Untagged  Flags = 1 << iota // eager, announce, withdraw: the untagged queue
	Ack                         // eager, data: answer with done when the message is whole; fetch: ask for that
	Full                        // credit: announce what the credit does not cover
	WithData                    // write, touch: raise a completion; eager, announce: the data was given
	Fetching                    // atomic: answer with the old values
	Awaited                     // fetch: the receive was posted when the announcement came
	Unawaited                   // credit: a large eager message found no receive
	Staying                     // goodbye: only the link ends, and the endpoint stays open
)

// A Header starts each frame. It is four words, so that it stays in registers.
type Header struct {
	first, a, b, c uint64
}

func header(kind Kind, flags Flags, channel uint16, length int, a, b, c uint64) Header {
	return Header{uint64(kind) | uint64(flags)<<8 | uint64(channel)<<16 | uint64(length)<<32, a, b, c}
}

// Eager starts a message, whose payload follows. With Ack, idOrCredit is the
// sender's id. Without, it is bytes of credit for the other direction.
func Eager(flags Flags, channel uint16, size int, tag, data, idOrCredit uint64) Header {
	return header(KindEager, flags, channel, size, tag, data, idOrCredit)
}

// Announce starts a message without its payload. See [PutAnnouncement].
func Announce(flags Flags, channel uint16, key []byte, tag, data, id uint64) Header {
	return header(KindAnnounce, flags, channel, sizePrefix+len(key), tag, data, id)
}

// Fetch asks for the first bytes of an announced message, as data frames for replyID.
func Fetch(flags Flags, id, replyID uint64, wanted int) Header {
	return header(KindFetch, flags, 0, 0, replyID, uint64(wanted), id)
}

// Data starts the next bytes of what was fetched or read.
func Data(flags Flags, length int, id uint64) Header {
	return header(KindData, flags, 0, length, 0, 0, id)
}

// Done ends an operation of the peer's.
func Done(id uint64, s Status) Header { return header(KindDone, 0, 0, 0, uint64(s), 0, id) }

// Withdraw asks to take an announcement back.
func Withdraw(flags Flags, channel uint16, tag, id uint64) Header {
	return header(KindWithdraw, flags, channel, 0, tag, 0, id)
}

// Credit gives credit back.
func Credit(flags Flags, channel uint16, bytes, slots int) Header {
	return header(KindCredit, flags, channel, 0, uint64(bytes), uint64(slots), 0)
}

// Access starts a read, a write or a touch. See [PutAccess].
func Access(kind Kind, flags Flags, channel uint16, key, offset, id uint64) Header {
	return header(kind, flags, channel, accessSize, key, offset, id)
}

// WriteData starts the next bytes of the last write.
func WriteData(length int) Header { return header(KindWriteData, 0, 0, length, 0, 0, 0) }

// Atomic starts an atomic. See [AtomicBody].
func Atomic(flags Flags, length int, key, offset, id uint64) Header {
	return header(KindAtomic, flags, 0, length, key, offset, id)
}

// Goodbye is the last frame of a side that ends a link. From version 2 on it says how
// many bytes of frames that side has taken in.
func Goodbye(flags Flags, bytes uint64) Header { return header(KindGoodbye, flags, 0, 0, bytes, 0, 0) }

// Abort says that no more will come of a message or a write, or is wanted of a read.
func Abort(id uint64) Header { return header(KindAbort, 0, 0, 0, 0, 0, id) }

// PutBack undoes a fetch that had Ack, so that the message is only announced again.
func PutBack(id, replyID uint64) Header { return header(KindPutBack, 0, 0, 0, replyID, 0, id) }

// AsEager is the header of a message, for when its payload is whole and needs no answer.
func (h Header) AsEager() Header {
	return Eager(Flags(h.first>>8)&(Untagged|WithData), h.Channel(), 0, h.a, h.b, 0)
}

// Parse reads a header. It reads each byte once, since a peer may be changing them.
func Parse(b []byte) Header {
	_ = b[HeaderSize-1]
	return Header{le.Uint64(b), le.Uint64(b[8:]), le.Uint64(b[16:]), le.Uint64(b[24:])}
}

// Put writes the header.
func (h Header) Put(b []byte) {
	_ = b[HeaderSize-1]
	le.PutUint64(b, h.first)
	le.PutUint64(b[8:], h.a)
	le.PutUint64(b[16:], h.b)
	le.PutUint64(b[24:], h.c)
}

// Words returns the header as four little-endian words.
func (h Header) Words() (first, a, b, c uint64) { return h.first, h.a, h.b, h.c }

// FromWords undoes Words, for a frame with that many bytes of payload.
func FromWords(first, a, b, c uint64, length int) Header {
	return Header{uint64(uint32(first)) | uint64(length)<<32, a, b, c}
}

// Every frame has these.

func (h Header) Kind() Kind          { return Kind(h.first) }
func (h Header) Has(flag Flags) bool { return Flags(h.first>>8)&flag != 0 }
func (h Header) Flags() Flags        { return Flags(h.first >> 8) }
func (h Header) Channel() uint16     { return uint16(h.first >> 16) }
func (h Header) Length() int         { return int(h.first >> 32) }

// These are the arguments of the constructors, under the same names.

func (h Header) ID() uint64             { return h.c }
func (h Header) Tag() uint64            { return h.a }
func (h Header) Data() uint64           { return h.b }
func (h Header) ReplyID() uint64        { return h.a }
func (h Header) Wanted() uint64         { return h.b }
func (h Header) Key() uint64            { return h.a }
func (h Header) Offset() uint64         { return h.b }
func (h Header) Bytes() uint64          { return h.a }
func (h Header) Slots() uint64          { return h.b }
func (h Header) Status() (Status, bool) { return Status(h.a), h.a < uint64(statusCount) }

// IsPlainEager reports whether h starts a message on channel 0, with no flag and
// no credit.
func (h Header) IsPlainEager() bool {
	return uint32(h.first) == uint32(KindEager) && h.c == 0
}

// PiggybackCredit is the bytes of credit that an eager frame carries.
func (h Header) PiggybackCredit() uint64 {
	if h.Has(Ack) {
		return 0
	}
	return h.c
}

// A Status is how the peer's side of an operation ended.
type Status uint8

// The statuses.
const (
	OK Status = iota
	Canceled
	Dropped
	BadKey
	OutOfRange
	NoRight
	Misaligned
	statusCount
)
