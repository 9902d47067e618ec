package engine

// buffers are the pieces of one message or remote access, with a cursor.
type buffers struct {
	pieces        [][]byte // none is empty
	room          int      // their total length
	moved         int
	firstPiece    [1][]byte // so that one piece needs no list of its own
	piece, offset int       // the cursor
}

func (b *buffers) add(piece []byte) {
	if len(piece) > 0 {
		b.pieces = append(b.pieces, piece)
		b.room += len(piece)
	}
}

func (b *buffers) addAll(pieces [][]byte) {
	for _, piece := range pieces {
		b.add(piece)
	}
}

func (b *buffers) dropBuffers() {
	for i := len(b.pieces) - 1; i > 0; i-- { // not clear, which is a call
		b.pieces[i] = nil
	}
	b.pieces[:1][0], b.firstPiece[0] = nil, nil
	b.pieces, b.room, b.piece, b.offset = b.pieces[:0], 0, 0, 0
}

// trim shortens the buffers to n bytes.
func (b *buffers) trim(n int) {
	for b.room > n {
		last := len(b.pieces) - 1
		cut := min(b.room-n, len(b.pieces[last]))
		b.room -= cut
		b.pieces[last] = b.pieces[last][:len(b.pieces[last])-cut]
		if len(b.pieces[last]) == 0 {
			b.pieces[last] = nil
			b.pieces = b.pieces[:last]
		}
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
	b.add(own)
}
