// Package handshake admits a peer to a connection, as docs/protocol.md describes.
// It takes bytes, and returns bytes and an outcome: it does no I/O, and has no clock.
//
//	Dialer                   Acceptor
//	  Hello    -- hello -->
//	         <-- challenge --          proves the acceptor's secret
//	  Prove    -- proof -->            proves that secret too, and the dialer's own
//	          <-- verdict --           which [Resolve] chooses
//
// If either side demands TLS, that starts first, and then all of the above runs inside it.
package handshake

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
)

var le = binary.LittleEndian

const (
	magic = "WEFT"

	// The header is the magic, the version, the kind, and the length of the body.
	versionAt  = 4
	kindAt     = 5
	lengthAt   = 6
	headerSize = 8
	maxBody    = 1024
)

type kind uint8

const (
	kindNone      kind = iota // is never sent
	kindHello                 // nonce, instance, options
	kindChallenge             // nonce, instance, realm, options, proof of the acceptor's secret
	kindProof                 // terms, alias, pseudonym, claims, options, proofs of the acceptor's secret and the dialer's
	kindVerdict               // terms, verdict
	kindEncrypt               // nothing. A dialer asks for TLS, and an acceptor says that it follows
	kindAnswer                // terms, verdict, private data
)

// The sizes of the bodies and their parts.
const (
	macSize       = len(mac{})
	claimSize     = len(NameClaim{})
	termsSize     = 16
	helloSize     = len(nonce{}) + len(Instance{})
	challengeSize = helloSize + len(Realm{}) + macSize
	minProofSize  = termsSize + 1 + len(Pseudonym{}) + 2*macSize // with no claims
	verdictSize   = termsSize + 1
)

// A message is a header and its whole body.
type message []byte

// newMessage returns a header, to which the body is to be appended.
func newMessage(v Version, k kind, bodySize int) message {
	m := append(make(message, 0, headerSize+bodySize), magic...)
	return le.AppendUint16(append(m, byte(v), byte(k)), uint16(bodySize))
}

// newOpening starts a hello or a challenge: a fresh nonce, and who is speaking.
func newOpening(v Version, k kind, bodySize int, self Instance, random func([]byte)) message {
	var n nonce
	random(n[:])
	return append(append(newMessage(v, k, bodySize), n[:]...), self[:]...)
}

func (m message) body() []byte     { return m[headerSize:] }
func (m message) version() Version { return Version(m[versionAt]) }

// sender is the instance in a hello or a challenge.
func (m message) sender() Instance { return Instance(m.body()[len(nonce{}):]) }

// is reports whether the message is of kind k, and has a size that fits it.
func (m message) is(k kind) bool {
	if kind(m[kindAt]) != k {
		return false
	}
	grows := m.version() > Version1
	switch size := len(m.body()); k {
	case kindHello:
		return size == helloSize || grows && size > helloSize
	case kindChallenge:
		return size == challengeSize || grows && size > challengeSize
	case kindProof:
		return grows && size > minProofSize || !grows && size >= minProofSize && (size-minProofSize)%claimSize == 0
	case kindVerdict:
		return size == verdictSize
	case kindAnswer:
		return grows && size >= verdictSize && size <= verdictSize+MaxPrivate
	case kindEncrypt:
		return grows && size == 0
	}
	return false
}

// A reader cuts a stream into messages.
type reader struct{ partial []byte }

// next takes bytes of one message from data. It returns the message if that is
// now whole, and the bytes that it did not take.
func (r *reader) next(data []byte, newest Version) (m message, rest []byte, err error) {
	data = r.fill(data, headerSize)
	n := min(len(r.partial), len(magic))
	if string(r.partial[:n]) != magic[:n] {
		return nil, nil, violation("what is there does not speak weft's protocol")
	}
	if len(r.partial) < headerSize {
		return nil, nil, nil
	}
	if theirs := Version(r.partial[versionAt]); theirs < Version1 || theirs > newest {
		return nil, nil, notAdmitted(fmt.Sprintf("the peer speaks protocol version %d, and this side %d to %d", theirs, Version1, newest))
	}
	size := int(le.Uint16(r.partial[lengthAt:]))
	if size > maxBody {
		return nil, nil, violation("an oversized handshake")
	}
	data = r.fill(data, headerSize+size)
	if len(r.partial) == headerSize+size {
		m, r.partial = r.partial, nil
	}
	return m, data, nil
}

// fill takes from data until the reader has total bytes, and returns the rest.
func (r *reader) fill(data []byte, total int) []byte {
	n := min(len(data), max(total-len(r.partial), 0))
	r.partial = append(r.partial, data[:n]...)
	return data[n:]
}

var (
	// ErrBadWelcome is for a welcome that has impossible terms, or that comes
	// before the whole proof has been sent.
	ErrBadWelcome = violation("a welcome out of turn")

	// ErrWithdrawn says that the dialer has no more use for the connection. Nothing is wrong.
	ErrWithdrawn = errors.New("the dialer withdrew")

	errCannotEncrypt = notAdmitted("this side demands encryption, and the peer has an older release of weft, which cannot encrypt; upgrade it")
	errOutOfTurn     = violation("a handshake message out of turn")
	errWrongSecret   = notAdmitted("another endpoint is at that address now, or the key is wrong")
)

func violation(what string) error { return fmt.Errorf("%w: %s", fabric.ErrProtocol, what) }

func notAdmitted(why string) error { return fmt.Errorf("%w: %s", fabric.ErrNotAdmitted, why) }
