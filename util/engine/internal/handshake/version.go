package handshake

import (
	"bytes"
	"fmt"
)

// A Version is one of the protocol's. Two endpoints speak the newest that both know.
type Version uint8

// The versions that this build knows.
const (
	Version1 Version = 1
	Version2 Version = 2
	Newest           = Version2
)

// An acceptor of version 1 takes only a hello of that version and its exact size. So a
// dialer that knows a newer one says so at the end of its nonce: this mark, and then the
// number. The proofs cover that, so nobody between the two can talk them down.
const newerMark = "weft+"

func markNewest(n []byte, v Version) {
	if v > Version1 {
		copy(n[len(n)-len(newerMark)-1:], append([]byte(newerMark), byte(v)))
	}
}

// newest returns the newest version that a hello's sender speaks. Its header has the oldest.
func (m message) newest() Version {
	n := m.body()[:len(nonce{})]
	if last := len(n) - 1; bytes.HasSuffix(n[:last], []byte(newerMark)) {
		return max(m.version(), Version(n[last]))
	}
	return m.version()
}

// From version 2 on, a hello, a challenge and a proof may have options after their
// fixed fields. Each is a number (2 bytes), a length (2), and that many bytes.
const (
	optionHeader = 4
	required     = 1 << 15 // in the number: a side that does not know it must not go on
)

// checkOptions passes over a message's options, since none is defined yet.
func checkOptions(b []byte) error {
	for len(b) > 0 {
		if len(b) < optionHeader || len(b)-optionHeader < int(le.Uint16(b[2:])) {
			return violation("a malformed option in the handshake")
		}
		if number := le.Uint16(b); number&required != 0 {
			return notAdmitted(fmt.Sprintf("the peer requires option %d of the handshake, which this build lacks", number&^required))
		}
		b = b[optionHeader+int(le.Uint16(b[2:])):]
	}
	return nil
}
