package mux

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func pipe(t *testing.T) (a, b net.Conn) {
	a, b = net.Pipe()
	t.Cleanup(func() { _, _ = a.Close(), b.Close() })
	return a, b
}

func TestAnUnreadStreamHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, y := pipe(t)
		a, b := New(t.Context(), x, x, 2), New(t.Context(), y, y, 2)
		b.SetPatience(time.Second)
		data := slices.Repeat([]byte("0123456"), window)
		for number := range 2 {
			go func() {
				_, _ = a.Stream(number).Write(data)
				_ = a.Stream(number).Close()
			}()
		}
		for _, number := range []int{1, 0} {
			time.Sleep(time.Minute)
			got, err := io.ReadAll(b.Stream(number))
			require.NoError(t, err)
			require.True(t, bytes.Equal(data, got))
		}
	})
}

func TestSilenceEndsEveryCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x, _ := pipe(t)
		c := New(t.Context(), x, x, 1)
		c.SetPatience(time.Second)
		_, err := c.Stream(0).Write(make([]byte, 2*window))
		require.EqualError(t, err, "it was silent for 1s")
		_, err = c.Stream(0).Read(make([]byte, 1))
		require.EqualError(t, err, "it was silent for 1s")
	})
}

// pinging puts a ping after each write, as another process might.
type pinging struct {
	io.Writer
	t *testing.T
}

func (w pinging) Write(p []byte) (int, error) {
	if len(p) > maxWrite {
		w.t.Errorf("a pipe may split a write of %d bytes", len(p))
	}
	_, err := w.Writer.Write(slices.Concat(p, Ping()))
	return len(p), err
}

func TestPingsFitBetweenWrites(t *testing.T) {
	x, y := pipe(t)
	a, b := New(t.Context(), x, pinging{x, t}, 1), New(t.Context(), y, y, 1)
	go func() {
		for n := range 100 {
			_, _ = a.Stream(0).Write(make([]byte, 100*n))
		}
		_ = a.Stream(0).Close()
	}()
	got, err := io.ReadAll(b.Stream(0))
	require.NoError(t, err)
	require.True(t, bytes.Equal(make([]byte, 100*4950), got))
}

func TestGarbageIsRefused(t *testing.T) {
	full := frame(kindData, 0, maxData, make([]byte, maxData))
	for _, input := range [][]byte{[]byte("You have mail.\n"), frame(kindEnd, 1, 0, nil), frame(kindCredit, 0, 1, nil), slices.Repeat(full, 40)} {
		c := New(t.Context(), bytes.NewReader(input), io.Discard, 1)
		<-c.Context().Done()
		require.ErrorIs(t, context.Cause(c.Context()), ErrGarbled)
	}
}

func FuzzReceive(f *testing.F) {
	f.Add(slices.Concat(frame(kindData, 1, 2, []byte("hi")), Ping(), frame(kindEnd, 1, 0, nil)))
	f.Fuzz(func(t *testing.T, input []byte) {
		c := New(t.Context(), bytes.NewReader(input), io.Discard, 2)
		got, _ := io.ReadAll(c.Stream(1))
		require.LessOrEqual(t, len(got), len(input))
	})
}
