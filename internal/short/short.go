// Package short copies payloads that may be so short that a call would cost more
// than the copy.
package short

// Copy copies src to the start of dst, which must have room for it. One or two
// words need no call.
func Copy(dst, src []byte) {
	if last := len(src) - 8; uint(last) <= 8 {
		*(*[8]byte)(dst[last:]) = [8]byte(src[last:])
		*(*[8]byte)(dst) = [8]byte(src)
	} else {
		copy(dst, src)
	}
}
