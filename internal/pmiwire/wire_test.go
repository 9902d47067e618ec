package pmiwire

import (
	"bytes"
	"io"
	"maps"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func TestReadIsLoose(t *testing.T) {
	const stream = "\r\n\x00 rc=0\tcmd=get_result  stray value=a=b rc=1 =x empty= \r\ncmd=cut"
	r := NewReader(iotest.OneByteReader(strings.NewReader(stream)))
	m, err := r.Read()
	require.NoError(t, err)
	require.Equal(t, Message{"cmd": "get_result", "rc": "0", "value": "a=b", "empty": ""}, m)
	_, err = r.Read()
	require.ErrorIs(t, err, io.EOF)
}

func TestReadIsBounded(t *testing.T) {
	_, err := NewReader(strings.NewReader(strings.Repeat("x", MaxLine) + "\n")).Read()
	require.ErrorIs(t, err, ErrTooLong)
}

// FuzzRead checks that whatever is read can be written and read again.
func FuzzRead(f *testing.F) {
	f.Add("cmd=maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024\n\ncmd=barrier_out\n")
	f.Add("= == a=\x00\xff b\r\n")
	f.Fuzz(func(t *testing.T, stream string) {
		r := NewReader(strings.NewReader(stream))
		for m, err := r.Read(); err == nil; m, err = r.Read() {
			var line string
			for key, value := range m {
				line += key + "=" + value + " "
			}
			require.Equal(t, m, Parse(line))
		}
	})
}

// FuzzBatch checks that a batch gives back what was appended, after any bytes that parse.
func FuzzBatch(f *testing.F) {
	f.Add([]byte{1, 'a', 0}, "key", []byte("value"))
	f.Add([]byte{1, 'a', 0xff, 0xff, 0x7f}, "", []byte{})
	f.Fuzz(func(t *testing.T, before []byte, key string, value []byte) {
		want, got := map[string][]byte{}, map[string][]byte{}
		if Batch(before).AddTo(want) != nil {
			return
		}
		if _, taken := want[key]; !taken {
			want[key] = value
		}
		require.NoError(t, Batch(bytes.Clone(before)).Append(key, value).AddTo(got))
		require.True(t, maps.EqualFunc(want, got, bytes.Equal))
	})
}
