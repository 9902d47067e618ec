package handshake

import (
	"bytes"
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
