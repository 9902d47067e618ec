package pmix

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// maxDepth bounds arrays within arrays. Servers use three levels.
const maxDepth = 16

var errMalformed = fmt.Errorf("%w: its PMIx server sent a malformed answer", pmiwire.ErrLost)

// A value is a number or bytes, if its kind is one of those. Others are only passed over.
type value struct {
	kind   kind
	number uint64
	bytes  []byte // part of the answer
}

// unpadded returns the bytes that [packer.padded] was given.
func (v value) unpadded() ([]byte, error) {
	if v.kind != kindBytes || len(v.bytes) == 0 {
		return nil, errMalformed
	}
	return v.bytes[:len(v.bytes)-1], nil
}

// An unpacker reads an answer, and allocates nothing. After an error it has no more
// bytes, and returns zeros.
type unpacker struct {
	encoding
	b   []byte
	err error
}

func (u *unpacker) fail(err error) {
	u.b = nil
	if u.err == nil {
		u.err = err
	}
}

func (u *unpacker) take(n uint64) []byte {
	if n > uint64(len(u.b)) {
		u.fail(errMalformed)
		return nil
	}
	taken := u.b[:n:n]
	u.b = u.b[n:]
	return taken
}

// integer returns a negative number in two's complement.
func (u *unpacker) integer(i integer) (v uint64) {
	if u.varints && i.width > 1 {
		v = u.varint()
		if i.signed {
			v = v>>1 ^ -(v & 1)
		}
		return v
	}
	for _, b := range u.take(uint64(i.width)) {
		v = v<<8 | uint64(b)
	}
	if spare := 64 - 8*i.width; i.signed {
		v = uint64(int64(v<<spare) >> spare)
	}
	return v
}

// varint reads seven bits a byte, the lowest first. A ninth byte has eight.
func (u *unpacker) varint() (v uint64) {
	for shift := 0; ; shift += 7 {
		b := u.integer(byte8)
		if b < 0x80 || shift == 56 {
			return v | b<<shift
		}
		v |= (b & 0x7f) << shift
	}
}

func (u *unpacker) kind() kind { return kind(u.integer(unsigned16)) }

// one reads the start of an array that must have one element.
func (u *unpacker) one() *unpacker {
	if u.integer(signed32) != 1 {
		u.fail(errMalformed)
	}
	return u
}

// actual returns the kind that the next elements really have.
func (u *unpacker) actual(k kind) kind {
	if !u.describes(k) {
		return k
	}
	if k = u.kind(); integers[k].width == 0 {
		u.fail(errMalformed)
	}
	return k
}

func (u *unpacker) size() uint64 { return u.integer(integers[u.actual(kindSize)]) }

func (u *unpacker) bytes() []byte { return u.take(u.size()) }

func (u *unpacker) text() []byte {
	return bytes.TrimSuffix(u.take(u.integer(signed32)), []byte{0})
}

// value reads a kind, and an element of it.
func (u *unpacker) value(depth int) value { return u.element(u.actual(u.kind()), depth) }

func (u *unpacker) element(k kind, depth int) value {
	v := value{kind: k}
	if depth > maxDepth {
		u.fail(errMalformed)
		return v
	}
	if i, ok := integers[k]; ok {
		v.number = u.integer(i)
		return v
	}
	switch k {
	case kindUndefined:
	case kindString, kindFloat, kindDouble, kindNamespace, kindCPUSet:
		v.bytes = u.text()
	case kindBytes, kindCompressedString, kindCompressedBytes:
		v.bytes = u.bytes()
	case kindTimeval:
		u.integer(unsigned64)
		u.integer(unsigned64)
	case kindProcess:
		v.bytes, v.number = u.text(), u.integer(unsigned32)
	case kindVariable: // name, value and separator
		u.text()
		u.text()
		u.integer(byte8)
	case kindInfo: // key, directives and value
		u.text()
		u.integer(unsigned32)
		u.value(depth + 1)
	case kindValue:
		u.value(depth + 1)
	case kindArray:
		u.array(depth + 1)
	case kindRegex:
		u.regex()
	default:
		u.fail(fmt.Errorf("%w: its PMIx server sent a value of type %d, which weft does not know", pmiwire.ErrUnsupported, k))
	}
	return v
}

// array ends with the bytes, whatever its length says: each element takes at least one.
func (u *unpacker) array(depth int) {
	k, n := u.kind(), u.size()
	if k == kindUndefined || n == 0 {
		return
	}
	for k = u.actual(k); n > 0 && u.err == nil; n-- {
		u.element(k, depth)
	}
}

// regex passes over a list of hosts or ranks. It is a C string, or three and then
// compressed bytes: "blob:", "component=zlib:" and "size=N:".
func (u *unpacker) regex() {
	cString := func() []byte {
		s, _, _ := bytes.Cut(u.b, []byte{0})
		u.take(uint64(len(s)) + 1)
		return s
	}
	if string(cString()) != "blob:" {
		return
	}
	cString()
	n, err := strconv.ParseUint(string(bytes.TrimSuffix(bytes.TrimPrefix(cString(), []byte("size=")), []byte(":"))), 10, 32)
	if err != nil {
		u.fail(errMalformed)
	}
	u.take(n)
}

var errAbsent = errors.New("the answer lacks it")

// find returns a key's value from the answer to a get. That is a row of byte strings,
// each with a process and then its keys and values.
func (u *unpacker) find(rank uint32, key string) (value, error) {
	for len(u.b) > 0 {
		part := unpacker{encoding: u.encoding, b: u.one().bytes()}
		if len(part.b) == 0 {
			continue
		}
		owner := part.one().element(kindProcess, 0).number
		for owner == uint64(rank) && len(part.b) > 0 {
			name, v := part.one().text(), part.value(0)
			if string(name) == key && part.err == nil {
				return v, nil
			}
		}
		if part.err != nil {
			return value{}, part.err
		}
	}
	if u.err != nil {
		return value{}, u.err
	}
	return value{}, errAbsent
}

// lookedUp returns the bytes in the answer to the look-up of one key.
func (u *unpacker) lookedUp(key string) ([]byte, error) {
	count := u.one().size()
	u.one().element(kindProcess, 0) // who published it
	name, v := u.text(), u.value(0)
	if u.err != nil {
		return nil, u.err
	} else if count != 1 || string(name) != key {
		return nil, errMalformed
	}
	return v.unpadded()
}
