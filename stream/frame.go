package stream

import "strconv"

// A frame is one message on the mux's channel. Its header travels in the
// message's tag and data, so that the payload is the stream's bytes alone.
//
//	tag:  version (4 bits), kind (4), the sender dialed (1), connection (55)
//	data: value
//
// Every value is absolute, since a small message may complete ahead of a large one.
type frame struct {
	kind  kind
	id    connID // as the side that holds the frame knows the connection
	value uint64
}

type kind uint8

// The kinds of frame, in the order of their priority within a connection.
const (
	kindOpen   kind = iota + 1 // value: the dialer's window
	kindAccept                 // value: the listener's window
	kindReset                  // refuses, aborts, or confirms a close; a refusal's value may be addressGivenUp
	kindCredit                 // value: the offset up to which the peer may send
	kindData                   // value: the payload's offset
	kindFinish                 // value: the stream's length
	kindClose                  // as kindFinish, and the sender reads no more
)

// ends reports whether a frame of this kind follows the last byte of its stream.
func (k kind) ends() bool { return k == kindFinish || k == kindClose }

// A connID is a number that the dialer chose, and dialedBit on the dialer's side.
type connID uint64

const (
	version             = 1
	versionShift        = 60
	kindShift           = 56
	dialedBit    connID = 1 << 55

	// frameSize bounds a payload. It is the default eager limit, so that a
	// frame needs no answer from its receiver.
	frameSize = 16 << 10
)

func (id connID) dialed() bool { return id&dialedBit != 0 }

func (f frame) tag() uint64 {
	return version<<versionShift | uint64(f.kind)<<kindShift | uint64(f.id)
}

// parseFrame reads the header of a message with size bytes of payload. The id is
// good even with an error.
func parseFrame(tag, data uint64, size int) (frame, error) {
	f := frame{
		kind:  kind(tag >> kindShift & 15),
		id:    connID(tag&(1<<kindShift-1)) ^ dialedBit,
		value: data,
	}
	switch {
	case tag>>versionShift != version:
		return f, violation("the peer speaks stream version " + strconv.FormatUint(tag>>versionShift, 10))
	case f.kind < kindOpen || f.kind > kindClose:
		return f, violation("unknown kind of stream frame")
	case size > frameSize || (size > 0) != (f.kind == kindData):
		return f, violation("a stream frame has the wrong length")
	case f.kind == kindOpen && f.id.dialed(), f.kind == kindAccept && !f.id.dialed():
		return f, violation("a stream was opened from the wrong side")
	}
	return f, nil
}
