package engine

import "slices"

// buffers are the pieces of one message or remote access, with a cursor.
type buffers struct {
	only          [1][]byte // pieces is this, unless there are several
	room          int       // their total length, or 0 while they are kept from a message
	moved         int
	pieces        [][]byte // none is empty, unless it is the only one
	piece, offset int      // the cursor
	several       [][]byte // kept for the next use
}

// setBuffer gives unused buffers one piece.
func (b *buffers) setBuffer(piece []byte) { b.only[0], b.room = piece, len(piece) }

// addBuffers gives them more.
func (b *buffers) addBuffers(rest [][]byte) {
	if len(rest) == 0 {
		return
	}
	b.several = append(append(b.several, b.only[0]), rest...)
	b.pieces = slices.DeleteFunc(b.several, func(piece []byte) bool { return len(piece) == 0 })
	for _, piece := range rest {
		b.room += len(piece)
	}
}

func (b *buffers) dropBuffers() {
	clear(b.several)
	b.only[0], b.pieces, b.several = nil, b.only[:], b.several[:0]
	b.room, b.piece, b.offset = 0, 0, 0
}

// first appends the pieces that hold the first n bytes.
func (b *buffers) first(to [][]byte, n int) [][]byte {
	for i := 0; n > 0; i++ {
		piece := b.pieces[i][:min(n, len(b.pieces[i]))]
		to, n = append(to, piece), n-len(piece)
	}
	return to
}

// rewind moves the cursor back to the start, with all the room ahead of it.
func (b *buffers) rewind() {
	b.moved, b.piece, b.offset, b.room = 0, 0, 0, 0
	for _, piece := range b.pieces {
		b.room += len(piece)
	}
}

// copyMoved copies the bytes before the cursor.
func (b *buffers) copyMoved(to []byte) {
	to = to[:b.moved]
	for _, piece := range b.pieces {
		to = to[copy(to, piece):]
	}
}

// ahead returns the bytes at the cursor: at most n, and at least one.
func (b *buffers) ahead(n int) []byte {
	rest := b.pieces[b.piece][b.offset:]
	return rest[:min(n, len(rest))]
}

// advance moves the cursor over bytes that ahead returned.
func (b *buffers) advance(n int) {
	b.moved += n
	b.offset += n
	if b.offset == len(b.pieces[b.piece]) {
		b.piece, b.offset = b.piece+1, 0
	}
}

// fill copies as much of src as fits to the start of the buffers.
func (b *buffers) fill(src []byte) {
	src = src[:min(len(src), b.room)]
	for _, piece := range b.pieces {
		n := copy(piece, src)
		b.moved += n
		src = src[n:]
	}
}

// replaceBy copies the pieces to own, which has room for them, and keeps only that.
func (b *buffers) replaceBy(own []byte) {
	own = own[:0]
	for _, piece := range b.pieces {
		own = append(own, piece...)
	}
	b.dropBuffers()
	b.setBuffer(own)
}
