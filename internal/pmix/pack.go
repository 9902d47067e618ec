package pmix

import "encoding/binary"

// A packer builds a request. A buffer of PMIx is a row of arrays, each after its length.
type packer struct {
	encoding
	b []byte
}

// one starts an array of one element.
func (p *packer) one() *packer { return p.integer(signed32, 1) }

// integer takes no unsigned value above 2^63, where PMIx's varints and Go's differ.
func (p *packer) integer(i integer, v int64) *packer {
	switch {
	case !p.varints || i.width == 1:
		p.b = append(p.b, binary.BigEndian.AppendUint64(nil, uint64(v))[8-i.width:]...)
	case i.signed:
		p.b = binary.AppendVarint(p.b, v)
	default:
		p.b = binary.AppendUvarint(p.b, uint64(v))
	}
	return p
}

func (p *packer) kind(k kind) *packer { return p.integer(unsigned16, int64(k)) }

func (p *packer) size(n int) *packer {
	if p.describes(kindSize) {
		p.kind(kindUint64)
	}
	return p.integer(unsigned64, int64(n))
}

func (p *packer) text(s string) *packer {
	p.integer(signed32, int64(len(s)+1))
	p.b = append(append(p.b, s...), 0)
	return p
}

func (p *packer) bytes(b []byte) *packer {
	p.size(len(b))
	p.b = append(p.b, b...)
	return p
}

// padded adds a value of bytes, with one more at the end: not every server keeps an empty one.
func (p *packer) padded(b []byte) *packer {
	p.kind(kindBytes).size(len(b) + 1)
	p.b = append(append(p.b, b...), 0)
	return p
}

// info starts a key and its value, with no directives.
func (p *packer) info(key string) *packer { return p.text(key).integer(unsigned32, 0) }

// option adds a list of options with only this one, which is true.
func (p *packer) option(key string) *packer {
	return p.one().size(1).one().info(key).kind(kindBool).integer(byte8, 1)
}
