package secured

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/stream"
)

const marker = "attack at dawn. "

func TestPayloadsAreNotOnTheWireIfEitherSideAsks(t *testing.T) {
	for _, asks := range [][2]bool{{true, true}, {true, false}, {false, true}, {false, false}} {
		var seen text
		a, b := client(t, fabric.DomainConfig{Encrypt: asks[0]}), server(t, fabric.DomainConfig{Encrypt: asks[1]}, "key")
		to := a.insert(proxy(t, b.address(), func(d, s net.Conn) {
			relay(duplex{io.TeeReader(d, &seen), d}, duplex{io.TeeReader(s, &seen), s})
		}), "key")
		from := a.greet(to, b)

		payload := bytes.Repeat([]byte(marker), 1<<16)
		for _, size := range []int{len(marker), 20 << 10, len(payload)} {
			got := make([]byte, size)
			require.NoError(t, a.Send(payload[:size], fabric.SendOp{To: to, Flags: fabric.Quiet}))
			must(b.recv(from, got))
			require.True(t, bytes.Equal(payload[:size], got))
		}
		region, got := must(b.Register(make([]byte, len(payload)), fabric.RegionConfig{Access: fabric.RemoteRead | fabric.RemoteWrite})), make([]byte, len(payload))
		must(a.do(func(r fabric.Request) error {
			return a.Write(payload, fabric.RMAOp{Peer: to, Region: region.Handle(), Request: r})
		}))
		must(a.do(func(r fabric.Request) error {
			return a.Read(got, fabric.RMAOp{Peer: to, Region: region.Handle(), Request: r})
		}))
		require.True(t, bytes.Equal(payload, got))

		want := asks[0] || asks[1]
		require.Equal(t, !want, strings.Contains(seen.String(), marker), asks)
		require.Equal(t, want, a.tls(to) != nil, asks)
		require.Equal(t, want, b.tls(from) != nil, asks)
		require.True(t, must(a.PeerInfo(to)).Remote.IsValid())
	}
}

func TestVariableEncryptsStreams(t *testing.T) {
	t.Setenv("WEFT_ENCRYPT", " On ")
	cfg := stream.Config{Hints: fabric.Hints{Provider: "sockets"}, Key: "key"}
	l := must(stream.Listen("127.0.0.1:0", cfg))
	defer func() { _ = l.Close() }()
	var seen text
	out := must(stream.Dial(t.Context(), proxy(t, l.Addr().String(), func(d, s net.Conn) { relay(duplex{io.TeeReader(d, &seen), d}, s) }), cfg))
	in := must(l.Accept())
	defer func() { _ = in.Close() }()
	must(io.WriteString(out, marker))
	require.NoError(t, out.Close())
	require.Equal(t, marker, string(must(io.ReadAll(in))))
	require.Contains(t, seen.String(), askForTLS)
	require.NotContains(t, seen.String(), marker)

	t.Setenv("WEFT_ENCRYPT", "please")
	_, err := fabric.Discover(fabric.Hints{})
	require.ErrorContains(t, err, `WEFT_ENCRYPT="please": want on or off`)
}

// tampered relays records. Once armed it passes one more, and has edit replace the next two.
func tampered(armed *atomic.Bool, edit func(first, second []byte) (out []byte, hangUp bool)) func(d, s net.Conn) {
	return func(d, s net.Conn) {
		back := make(chan struct{})
		go func() { _, _ = io.Copy(d, s); _ = d.Close(); close(back) }()
		_, err := io.CopyN(s, d, int64(len(askForTLS)))
		for passed := 0; err == nil; {
			var record, second []byte
			record, err = readRecord(d)
			if armed.Load() {
				passed++
			}
			hangUp := false
			if passed == 2 {
				second, err = readRecord(d)
				record, hangUp = edit(record, second)
				armed.Store(false) // so that a new link is left alone
				passed++
			}
			if _, _ = s.Write(record); hangUp {
				return
			}
		}
		<-back
	}
}

func TestTamperingGivesAnErrorAndNoWrongMessage(t *testing.T) {
	type edit = func(a, b []byte) ([]byte, bool)
	edits := map[string]edit{
		"replayed":        func(a, b []byte) ([]byte, bool) { return slices.Concat(a, a, b), false },
		"reordered":       func(a, b []byte) ([]byte, bool) { return slices.Concat(b, a), false },
		"dropped":         func(_, b []byte) ([]byte, bool) { return b, false },
		"one byte cut":    func(a, b []byte) ([]byte, bool) { return slices.Concat(a[:20], a[21:], b), false },
		"cut in a record": func(a, _ []byte) ([]byte, bool) { return a[:len(a)-1], true },
		"cut at its end":  func(a, _ []byte) ([]byte, bool) { return a, true },
		"in the clear":    func(a, b []byte) ([]byte, bool) { return slices.Concat([]byte(askForTLS), a, b), false },
	}
	for _, at := range []int{0, 1, 2, 3, 4, 5, 30, 50} {
		edits[fmt.Sprint("flipped at ", at)] = func(a, b []byte) ([]byte, bool) { a[at] ^= 1; return slices.Concat(a, b), false }
	}
	for name, edit := range edits {
		for _, size := range []int{300, 40 << 10} {
			t.Run(fmt.Sprint(name, "/", size), func(t *testing.T) {
				var armed atomic.Bool
				a, b := client(t, encrypted), server(t, encrypted, "key")
				to := a.insert(proxy(t, b.address(), tampered(&armed, edit)), "key")
				from := a.greet(to, b)
				armed.Store(true)

				const count = 4
				var receives [count]fabric.Request
				var got [count][]byte
				for i := range count {
					receives[i], got[i] = must(b.NewRequest()), make([]byte, size)
					require.NoError(t, b.Recv(got[i], fabric.RecvOp{From: from, Request: receives[i]}))
				}
				for i := 0; i < count && a.send(to, bytes.Repeat([]byte{byte(i + 1)}, size)) == nil; i++ {
					if must(a.PeerInfo(to)).State != fabric.LinkUp {
						break
					}
				}
				var err error
				for i := range count {
					if _, err = receives[i].Wait(t.Context()); err == nil {
						require.True(t, bytes.Equal(bytes.Repeat([]byte{byte(i + 1)}, size), got[i]), "message %d", i)
					}
					require.Empty(t, bytes.Trim(got[i], string([]byte{0, byte(i + 1)})), "bytes that were not sent")
				}
				require.ErrorIs(t, err, fabric.ErrPeerLost)
				if !strings.HasPrefix(name, "cut") {
					require.ErrorIs(t, err, fabric.ErrProtocol)
				}
			})
		}
	}
}

func TestSenderLearnsOfAnAlteredMessage(t *testing.T) {
	var armed atomic.Bool
	a, b := client(t, encrypted), server(t, encrypted, "")
	to := a.insert(proxy(t, b.address(), tampered(&armed, func(a, b []byte) ([]byte, bool) {
		b[9] ^= 1
		return slices.Concat(a, b), false
	})), "")
	a.greet(to, b)
	armed.Store(true)
	for range 3 {
		require.NoError(t, a.send(to, nil))
	}
	require.Eventually(t, func() bool { return must(a.PeerInfo(to)).State == fabric.LinkDown }, patience, time.Millisecond)
	require.ErrorIs(t, a.Flush(t.Context(), to), fabric.ErrUndelivered)
}

// inTheMiddle has a TLS session of its own with each side, or talks to the dialer in the clear.
func inTheMiddle(withDialer bool, seen io.Writer) func(d, s net.Conn) {
	cfg := &tls.Config{Certificates: []tls.Certificate{newAuthority().issue("middle")}, InsecureSkipVerify: true}
	return func(d, s net.Conn) {
		_, _ = io.WriteString(s, askForTLS)
		_, _ = io.CopyN(io.Discard, s, int64(len(askForTLS)))
		if withDialer {
			_, _ = io.CopyN(d, d, int64(len(askForTLS)))
			d = tls.Server(d, cfg)
		}
		relay(duplex{io.TeeReader(d, seen), d}, tls.Client(s, cfg))
	}
}

func TestManInTheMiddleGetsNothing(t *testing.T) {
	for _, dialerAsks := range []bool{true, false} {
		var seen text
		a, b := client(t, fabric.DomainConfig{Encrypt: dialerAsks}), server(t, encrypted, "key")
		err := a.send(a.insert(proxy(t, b.address(), inTheMiddle(dialerAsks, &seen)), "key"), []byte(marker))
		require.ErrorIs(t, err, fabric.ErrNotAdmitted)
		require.Contains(t, seen.String(), "WEFT", "the hello")
		require.NotContains(t, seen.String(), marker)
		require.Zero(t, b.Stats().LinksMade)
	}
}

const (
	firstHello     = "WEFT\x01\x01\x20\x00" + "0123456789abcdef0123456789abcdef"
	verdictStart   = "WEFT\x01\x04\x11\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	verdictSlow    = verdictStart + "\x02"
	verdictVersion = verdictStart + "\x04"
)

func TestNoWayDownToTheClear(t *testing.T) {
	b := server(t, encrypted, "")
	old := must(net.Dial("tcp", b.address()))
	defer func() { _ = old.Close() }()
	must(io.WriteString(old, firstHello))
	require.Equal(t, verdictVersion, string(must(io.ReadAll(old))))
	b.logs("cannot encrypt")

	a, open := client(t, encrypted), server(t, plain, "")
	err := a.send(a.insert(proxy(t, open.address(), func(d, _ net.Conn) {
		_, _ = io.CopyN(io.Discard, d, int64(len(askForTLS)))
		_, _ = io.WriteString(d, verdictVersion)
	}), ""), nil)
	require.ErrorIs(t, err, fabric.ErrNotAdmitted)
	require.ErrorContains(t, err, "cannot encrypt")

	for _, before := range []string{"", askForTLS} { // a challenge in the clear, in place of TLS or inside its handshake
		err = a.send(a.insert(proxy(t, open.address(), func(d, s net.Conn) {
			_, _ = io.CopyN(io.Discard, d, int64(len(askForTLS)))
			_, _ = io.WriteString(d, before)
			_, _ = io.WriteString(s, firstHello)
			relay(d, duplex{s, io.Discard})
		}), ""), nil)
		require.ErrorIs(t, err, fabric.ErrProtocol)
	}
}

func TestStalledAndEndlessHandshakesHoldUpNobody(t *testing.T) {
	b := server(t, fabric.DomainConfig{Encrypt: true, ConnectTimeout: time.Hour}, "")
	start := func(then string) net.Conn {
		c := must(net.Dial("tcp", b.address()))
		t.Cleanup(func() { _ = c.Close() })
		must(io.WriteString(c, askForTLS+then))
		must(io.CopyN(io.Discard, c, int64(len(askForTLS))))
		return c
	}
	oldest := start("")
	for range 1024 {
		start("\x16\x03")
	}
	require.Equal(t, verdictSlow, string(must(io.ReadAll(oldest))))

	endless := start("\x16\x03\x01\x00\x04\x01\x00\xff\xff") // a hello of 64 KiB, a byte at a time
	_, _ = io.WriteString(endless, strings.Repeat("\x16\x03\x01\x00\x01x", 20000))
	b.logs("above the limit")

	a := client(t, encrypted)
	a.greet(a.insert(b.address(), ""), b)
}

func TestDialerThatWasTooSlowDialsAgain(t *testing.T) {
	a, b := client(t, encrypted), server(t, fabric.DomainConfig{Encrypt: true, ConnectTimeout: 300 * time.Millisecond}, "")
	var first sync.Once
	to := a.insert(proxy(t, b.address(), func(d, s net.Conn) {
		first.Do(func() { // only its request and its hello get through
			_, _ = io.CopyN(s, d, int64(len(askForTLS)))
			go func() { record, _ := readRecord(d); _, _ = s.Write(record) }()
			_, _ = io.Copy(d, s)
			_, _ = io.Copy(io.Discard, d)
		})
		relay(d, s)
	}), "")
	a.greet(to, b)
	require.NotZero(t, b.Stats().Rejected)
}

func TestTransportsUnderTheDemand(t *testing.T) {
	a, b := open(t, "auto", encrypted, fabric.EndpointConfig{}), open(t, "auto", encrypted, fabric.EndpointConfig{})
	to := must(a.av.Insert(b.Name()))
	a.greet(to, b)
	require.Equal(t, "shm", must(a.PeerInfo(to)).Path)
	require.Nil(t, a.tls(to))

	_, err := fabric.Discover(fabric.Hints{Provider: "verbs", Config: encrypted})
	require.ErrorContains(t, err, "encryption is demanded")
	_, err = fabric.Query(testenv.Released(fabric.Providers()[0]), fabric.Hints{Config: encrypted})
	require.ErrorIs(t, err, fabric.ErrNotSupported)
	_, err = fabric.Discover(fabric.Hints{Config: fabric.DomainConfig{TLS: &tls.Config{MaxVersion: tls.VersionTLS12}}})
	require.ErrorIs(t, err, fabric.ErrInvalid)
}
