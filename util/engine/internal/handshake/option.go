package handshake

import (
	"fmt"
	"slices"
)

// From version 2 on, a hello, a challenge and a proof may have options after their
// fixed fields. Each is a number (2 bytes), a length (2), and that many bytes.
const (
	optionHeader = 4
	required     = 1 << 15 // in the number: a side that does not know it must not go on
)

// optionOthers, in a challenge or a proof, has a proof for each of the sender's other secrets.
const optionOthers = 1

type optionSet struct {
	others   []mac
	connects bool
	private  []byte
}

// parseOptions passes over those that it does not know.
func parseOptions(b []byte) (o optionSet, err error) {
	for len(b) > 0 {
		if len(b) < optionHeader || len(b)-optionHeader < int(le.Uint16(b[2:])) {
			return o, violation("a malformed option in the handshake")
		}
		number, value := le.Uint16(b), b[optionHeader:][:le.Uint16(b[2:])]
		switch {
		case number == optionConnect && len(value) > MaxPrivate:
			return o, violation("too much private data")
		case number == optionConnect:
			o.connects, o.private = true, slices.Clone(value)
		case number&required != 0:
			return o, notAdmitted(fmt.Sprintf("the peer requires option %d of the handshake, which this build lacks", number&^required))
		case number != optionOthers:
		case len(value)%macSize != 0 || len(o.others)+len(value)/macSize > MaxOthers:
			return o, violation("malformed proofs of other keys")
		default:
			for proof := range slices.Chunk(value, macSize) {
				o.others = append(o.others, mac(proof))
			}
		}
		b = b[optionHeader+len(value):]
	}
	return o, nil
}

// othersSize is the size of what appendOthers adds.
func (id *Identity) othersSize(v Version) int {
	if v == Version1 || len(id.Others) == 0 {
		return 0
	}
	return optionHeader + len(id.Others)*macSize
}

// appendOthers adds optionOthers, if there is a use for it, to a message that follows t.
func (id *Identity) appendOthers(m message, prefix string, t transcript) message {
	size := id.othersSize(m.version())
	if size == 0 {
		return m
	}
	sum := t.digestWith(m)
	m = le.AppendUint16(le.AppendUint16(m, optionOthers), uint16(size-optionHeader))
	for _, s := range id.Others {
		proof := s.sign(prefix, sum[:])
		m = append(m, proof[:]...)
	}
	return m
}
