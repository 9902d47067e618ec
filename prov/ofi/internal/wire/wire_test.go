package wire

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	header  = Header{Token: 0x0807060504030201, Seq: 9, Ack: 10, Kind: Controls}
	control = Control{Step: Grant, Flags: Read | Lasting, Slot: 63, ID: 1, Start: 2, Key: 3, Length: 4, Name: "n"}
	hello   = Hello{Token: 5, Packet: 4096, NeedsBell: true, Provider: "efa", Name: "ab"}
)

func encodedHeader() []byte {
	b := make([]byte, HeaderSize)
	header.Put(b)
	return b
}

// Another build must read these bytes, or be of another Version.
func TestFixedBytes(t *testing.T) {
	for want, got := range map[string][]byte{
		"0102030405060708 09000000 0a000000 0100000000000000":                                  encodedHeader(),
		"02 11 3f 0100000000000000 0200000000000000 0300000000000000 0400000000000000 0100 6e": control.Append(nil),
		"01 01 0500000000000000 00100000 03 656661 6162":                                       hello.Append(nil),
		"70 020000 0102":      AppendNote(nil, Ping, []byte{1, 2}),
		"6f 0700000000000000": AppendKey(nil, 7),
	} {
		require.Equal(t, strings.ReplaceAll(want, " ", ""), hex.EncodeToString(got))
	}
}

func TestAnotherVersionIsNamed(t *testing.T) {
	_, err := ParseHello([]byte{Version + 1})
	require.ErrorContains(t, err, "version 2 of the ofi protocol")
}

// Whatever a parser takes, encodes to the same bytes.
func FuzzParsers(f *testing.F) {
	for _, seed := range [][]byte{encodedHeader(), control.Append(nil), hello.Append(nil), AppendKey(nil, 7), nil} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if h, ok := ParseHeader(b); ok {
			again := make([]byte, HeaderSize)
			h.Put(again)
			require.Equal(t, b[:HeaderSize], again)
		}
		if c, ok := ParseControl(b); ok {
			require.Equal(t, b[:c.Size()], c.Append(nil))
			require.Less(t, int(c.Slot), Slots)
		}
		if h, err := ParseHello(b); err == nil {
			require.Equal(t, b, h.Append(nil))
			require.GreaterOrEqual(t, h.Packet, MinPacket)
		}
		if id, ok := ParseKey(b); ok {
			require.Equal(t, b, AppendKey(nil, id))
		}
	})
}

// A stream gives the same notes wherever it is cut.
func FuzzNotes(f *testing.F) {
	f.Add(AppendNote(AppendNote(AppendNote(nil, Greeting, hello.Append(nil)), Bell, nil), Pong, encodedHeader()), uint8(3))
	f.Add([]byte{'d', 0xff, 0xff, 0xff, 1}, uint8(0))
	f.Fuzz(func(t *testing.T, stream []byte, step uint8) {
		read := func(step int) (again []byte, err error) {
			var notes Notes
			for rest := stream; len(rest) > 0 && err == nil; rest = rest[min(step, len(rest)):] {
				err = notes.Read(rest[:min(step, len(rest))], func(kind NoteKind, body []byte) error {
					again = AppendNote(again, kind, body)
					return nil
				})
				require.LessOrEqual(t, len(notes.partial), noteHeader+MaxPacket)
			}
			if err == nil {
				again = append(again, notes.partial...)
				require.Equal(t, string(stream), string(again))
			}
			return again, err
		}
		whole, wholeErr := read(len(stream))
		cut, cutErr := read(int(step) + 1)
		require.Equal(t, whole, cut)
		require.Equal(t, wholeErr, cutErr)
	})
}
