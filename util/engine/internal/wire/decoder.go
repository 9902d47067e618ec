package wire

// A Decoder knows where a stream of frames stands, which a medium may cut anywhere.
// The zero value is at the start of a frame.
type Decoder struct {
	have, left int // bytes of a header that have come, and of a payload that have not
	header     Header
	partial    [HeaderSize]byte
}

// AtFrame reports whether the next byte starts a frame.
func (d *Decoder) AtFrame() bool { return d.have|d.left == 0 }

// AtHeader reports whether data starts with a whole header, which Parse can read.
func (d *Decoder) AtHeader(data []byte) bool { return d.have|d.left == 0 && len(data) >= HeaderSize }

// Assemble takes the next bytes of a header that comes in pieces, and returns the
// bytes after them. Left must be 0.
func (d *Decoder) Assemble(data []byte) (h Header, rest []byte, whole bool) {
	n := copy(d.partial[d.have:], data)
	d.have += n
	if d.have < HeaderSize {
		return h, nil, false
	}
	d.have = 0
	return Parse(d.partial[:]), data[n:], true
}

// Expect says that the payload of h comes next, and is to be counted by Consume.
func (d *Decoder) Expect(h Header) { d.header, d.left = h, h.Length() }

// Header is the header that Expect was given.
func (d *Decoder) Header() Header { return d.header }

// Left is the number of bytes of that payload that have not come.
func (d *Decoder) Left() int { return d.left }

// Consume counts n of them, and reports whether they were the last.
func (d *Decoder) Consume(n int) bool {
	d.left -= n
	return d.left == 0
}

// Skip passes over frames, and returns the first of this kind whose header ends in data.
func (d *Decoder) Skip(data []byte, to Kind) (h Header, found bool) {
	for len(data) > 0 {
		if n := min(d.left, len(data)); n > 0 {
			d.left, data = d.left-n, data[n:]
		} else if h, data, found = d.Assemble(data); found {
			d.Expect(h)
			if h.Kind() == to {
				return h, true
			}
		}
	}
	return Header{}, false
}
