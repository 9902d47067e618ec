package wire

import (
	"bytes"
	"encoding/hex"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func unhex(s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func encode(h Header) []byte {
	b := make([]byte, HeaderSize)
	h.Put(b)
	return b
}

// fixedHeaders follow docs/protocol.md, and must never change.
var fixedHeaders = []struct {
	header Header
	bytes  string
}{
	{Eager(Untagged|Ack, 0x102, 3, 0x1122334455667788, 0xb, 0xc), "01 03 0201 03000000 8877665544332211 0b00000000000000 0c00000000000000"},
	{Announce(WithData, 4095, []byte{1, 2}, 0xa, 0xb, 0xc), "02 08 ff0f 0a000000 0a00000000000000 0b00000000000000 0c00000000000000"},
	{Fetch(0, 0xc, 0xa, 1<<33), "03 00 0000 00000000 0a00000000000000 0000000002000000 0c00000000000000"},
	{Data(Ack, 5, 0xc), "04 02 0000 05000000 0000000000000000 0000000000000000 0c00000000000000"},
	{Done(0xc, Misaligned), "05 00 0000 00000000 0600000000000000 0000000000000000 0c00000000000000"},
	{Withdraw(Untagged, 7, 0xa, 0xc), "06 01 0700 00000000 0a00000000000000 0000000000000000 0c00000000000000"},
	{Credit(Full, 7, 0xa, 0xb), "07 04 0700 00000000 0a00000000000000 0b00000000000000 0000000000000000"},
	{Access(KindRead, 0, 7, 0xa, 0xb, 0xc), "08 00 0700 10000000 0a00000000000000 0b00000000000000 0c00000000000000"},
	{Access(KindWrite, WithData, 7, 0xa, 0xb, 0xc), "09 08 0700 10000000 0a00000000000000 0b00000000000000 0c00000000000000"},
	{WriteData(33), "0a 00 0000 21000000 0000000000000000 0000000000000000 0000000000000000"},
	{Atomic(Fetching, 16, 0xa, 0xb, 0xc), "0b 10 0000 10000000 0a00000000000000 0b00000000000000 0c00000000000000"},
	{Access(KindTouch, 0, 7, 0xa, 0xb, 0xc), "0c 00 0700 10000000 0a00000000000000 0b00000000000000 0c00000000000000"},
	{Goodbye(0, 0), "0d 00 0000 00000000 0000000000000000 0000000000000000 0000000000000000"},
	{Abort(0xc), "0e 00 0000 00000000 0000000000000000 0000000000000000 0c00000000000000"},
	{PutBack(0xc, 0xa), "0f 00 0000 00000000 0a00000000000000 0000000000000000 0c00000000000000"},
}

func TestHeaderBytes(t *testing.T) {
	for i, c := range fixedHeaders {
		want := unhex(c.bytes)
		require.Equal(t, want, encode(c.header))
		require.Equal(t, c.header, Parse(want))
		require.Equal(t, Kind(i+1), c.header.Kind())
		first, a, b, last := c.header.Words()
		require.Equal(t, want, le.AppendUint64(le.AppendUint64(le.AppendUint64(le.AppendUint64(nil, first), a), b), last))
	}
}

func TestFieldsHaveTheirConstructorsNames(t *testing.T) {
	h := Eager(Untagged, 9, 1<<32-1, 1, 2, 3)
	fetch, credit, read := Fetch(0, 1, 2, 3), Credit(0, 0, 1, 2), Access(KindRead, 0, 0, 1, 2, 3)
	require.Equal(t, 1<<32-1, h.Length())
	require.EqualValues(t, 9, h.Channel())
	require.True(t, h.Has(Untagged) && !h.Has(Ack))
	require.Equal(t, []uint64{1, 2, 3}, []uint64{h.Tag(), h.Data(), h.PiggybackCredit()})
	require.Equal(t, []uint64{1, 2, 3}, []uint64{fetch.ID(), fetch.ReplyID(), fetch.Wanted()})
	require.Equal(t, []uint64{1, 2, 3}, []uint64{read.Key(), read.Offset(), read.ID()})
	require.Equal(t, []uint64{1, 2}, []uint64{credit.Bytes(), credit.Slots()})
	require.Zero(t, Eager(Ack, 0, 0, 1, 2, 3).PiggybackCredit(), "an id is no credit")
}

func TestStatuses(t *testing.T) {
	for number, want := range []Status{OK, Canceled, Dropped, BadKey, OutOfRange, NoRight, Misaligned} {
		got, known := Header{a: uint64(number)}.Status()
		require.True(t, known)
		require.Equal(t, want, got)
	}
	for _, number := range []uint64{7, 256, 1 << 63} {
		_, known := Header{a: number}.Status()
		require.False(t, known)
	}
}

func TestBodyBytes(t *testing.T) {
	b := make([]byte, 10)
	PutAnnouncement(b, 1<<32+1, []byte{7, 8})
	require.Equal(t, unhex("0100000001000000 0708"), b)
	size, key, ok := ParseAnnouncement(b)
	require.True(t, ok && size == 1<<32+1 && bytes.Equal(key, []byte{7, 8}))

	b = make([]byte, 16)
	PutAccess(b, 0x102, 3)
	require.Equal(t, unhex("0201000000000000 0300000000000000"), b)
	length, data, ok := ParseAccess(b)
	require.True(t, ok && length == 0x102 && data == 3)

	for want, body := range map[string]AtomicBody{
		"08 02 000000000000 01020304 05060708": {fabric.AtomicCompareSwap, fabric.Uint32, []byte{1, 2, 3, 4}, []byte{5, 6, 7, 8}},
		"01 03 000000000000 01020304":          {fabric.AtomicAdd, fabric.Float32, []byte{1, 2, 3, 4}, nil},
	} {
		b = bytes.Repeat([]byte{0xff}, body.Len())
		body.Put(b)
		require.Equal(t, unhex(want), b)
		got, ok := ParseAtomic(b)
		require.True(t, ok)
		require.Equal(t, body, got)
	}
}

func TestMalformedBodies(t *testing.T) {
	for _, b := range [][]byte{nil, make([]byte, 7), make([]byte, 8+MaxKey+1), unhex("0000000000000080")} {
		_, _, ok := ParseAnnouncement(b)
		require.False(t, ok, "%x", b)
	}
	for _, b := range [][]byte{make([]byte, 15), make([]byte, 17), unhex("0000000000000080 0000000000000000")} {
		_, _, ok := ParseAccess(b)
		require.False(t, ok, "%x", b)
	}
	for _, b := range [][]byte{make([]byte, 7), unhex("09 05 000000000000")} { // a read travels as an add
		_, ok := ParseAtomic(b)
		require.False(t, ok, "%x", b)
	}
}

// What a parser accepts is written back as it came.
func FuzzBodies(f *testing.F) {
	f.Add(unhex("0100000001000000 0708"))
	f.Add(unhex("0802000000000000 0102030405060708"))
	f.Fuzz(func(t *testing.T, b []byte) {
		again := make([]byte, len(b))
		if size, key, ok := ParseAnnouncement(b); ok {
			require.True(t, size >= 0 && len(key) <= MaxKey)
			PutAnnouncement(again, size, key)
			require.Equal(t, b, again)
		}
		if length, data, ok := ParseAccess(b); ok {
			require.GreaterOrEqual(t, length, 0)
			PutAccess(again, length, data)
			require.Equal(t, b, again)
		}
		if a, ok := ParseAtomic(b); ok {
			require.Equal(t, len(b), a.Len())
			a.Put(again)
			require.Equal(t, slices.Concat(b[:2], make([]byte, 6), b[8:]), again)
		}
	})
}

// feed gives a decoder the next bytes as a link does, and returns them written anew,
// with the number of frames that they ended.
func feed(d *Decoder, data []byte) (out []byte, frames int) {
	for len(data) > 0 {
		var h Header
		switch whole := false; {
		case d.AtHeader(data):
			h, data = Parse(data), data[HeaderSize:]
		case d.Left() > 0:
			n := min(len(data), d.Left())
			out, data = append(out, data[:n]...), data[n:]
			if d.Consume(n) {
				frames++
			}
			continue
		default:
			h, data, whole = d.Assemble(data)
			if !whole {
				return out, frames
			}
		}
		d.Expect(h)
		out = append(out, encode(d.Header())...)
		if h.Length() == 0 {
			frames++
		}
	}
	return out, frames
}

// A stream has the same frames wherever it is cut.
func FuzzDecoder(f *testing.F) {
	var stream []byte
	for _, c := range fixedHeaders {
		stream = slices.Concat(stream, unhex(c.bytes), bytes.Repeat([]byte{1}, c.header.Length()))
	}
	for size := range byte(70) {
		f.Add(stream[:len(stream)-int(size)], bytes.Repeat([]byte{size, 1, size}, 30))
	}
	f.Fuzz(func(t *testing.T, stream, cuts []byte) {
		wantFrames, rest := 0, stream
		for len(rest) >= HeaderSize {
			size := HeaderSize + int(le.Uint32(rest[4:]))
			if size <= len(rest) {
				wantFrames++
			}
			rest = rest[min(size, len(rest)):]
		}
		want := stream[:len(stream)-len(rest)]

		var d Decoder
		var got []byte
		gotFrames := 0
		for i := 0; len(stream) > 0; i++ {
			n := len(stream)
			if i < len(cuts) {
				n = min(n, int(cuts[i]))
			}
			out, frames := feed(&d, stream[:n])
			got, gotFrames, stream = append(got, out...), gotFrames+frames, stream[n:]
		}
		require.True(t, bytes.Equal(want, got))
		require.Equal(t, wantFrames, gotFrames)
	})
}

// Skip takes over anywhere in a stream, and takes no payload for a header.
func TestSkip(t *testing.T) {
	decoy, goodbye := encode(Goodbye(0, 1)), Goodbye(Staying, 77)
	stream := slices.Concat(encode(Eager(0, 0, len(decoy), 0, 0, 0)), decoy, encode(Abort(1)), encode(Data(0, 1, 0)), []byte{13}, encode(goodbye))
	for start := range stream {
		for size := 1; size <= len(stream); size++ {
			var d Decoder
			feed(&d, stream[:start])
			at := start
			for piece := range slices.Chunk(stream[start:], size) {
				h, found := d.Skip(piece, KindGoodbye)
				at += len(piece)
				require.Equal(t, at == len(stream), found, "from %d in pieces of %d, at %d", start, size, at)
				require.True(t, !found || h == goodbye)
			}
		}
	}
	h, found := new(Decoder).Skip(slices.Concat(stream, decoy), KindGoodbye)
	require.True(t, found && h == goodbye, "the first counts")
}
