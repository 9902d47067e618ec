package card

// A Cursor walks through pieces without changing them. The zero value is at their start.
type Cursor struct{ Piece, offset int }

// Next returns up to n bytes, from one piece, and steps past them.
func (c *Cursor) Next(pieces [][]byte, n int) []byte {
	rest := pieces[c.Piece][c.offset:]
	if n < len(rest) {
		c.offset += n
		return rest[:n]
	}
	*c = Cursor{Piece: c.Piece + 1}
	return rest
}

// Skip steps past n bytes.
func (c *Cursor) Skip(pieces [][]byte, n int) {
	for n > 0 {
		n -= len(c.Next(pieces, n))
	}
}

// Gather fills a buffer from the pieces.
func (c *Cursor) Gather(into []byte, pieces [][]byte) {
	for len(into) > 0 {
		into = into[copy(into, c.Next(pieces, len(into))):]
	}
}

// Scatter empties a buffer into the pieces.
func (c *Cursor) Scatter(from []byte, pieces [][]byte) {
	for len(from) > 0 {
		from = from[copy(c.Next(pieces, len(from)), from):]
	}
}

// Length is that of all the pieces.
func Length(pieces [][]byte) (n int) {
	for _, piece := range pieces {
		n += len(piece)
	}
	return n
}
