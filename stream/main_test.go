package stream_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/stream"
)

const (
	loopback = "127.0.0.1:0"
	childVar = "STREAM_TEST_CHILD"
)

var providers = []string{"sockets", "shm", "auto"}

func TestMain(m *testing.M) {
	if role, provider, ok := strings.Cut(os.Getenv(childVar), "/"); ok {
		if err := child(role, provider); err != nil {
			fmt.Fprintln(os.Stderr, "child:", err)
			os.Exit(1)
		}
		return
	}
	goleak.VerifyTestMain(m)
}

func config(provider string) stream.Config {
	return stream.Config{Hints: fabric.Hints{Provider: provider, Config: fabric.DomainConfig{Interface: "lo"}}}
}

func eachProvider(t *testing.T, test func(*testing.T, stream.Config)) {
	for _, provider := range providers {
		t.Run(provider, func(t *testing.T) { test(t, config(provider)) })
	}
}

// pattern returns n bytes in which no stretch repeats.
func pattern(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b)
	return b
}

func closeLater(t testing.TB, c io.Closer) { t.Cleanup(func() { _ = c.Close() }) }

func openMux(t testing.TB, address string, cfg stream.Config) *stream.Mux {
	m, err := stream.Open(address, cfg)
	require.NoError(t, err)
	closeLater(t, m)
	return m
}

func listen(t testing.TB, cfg stream.Config) net.Listener {
	l, err := stream.Listen(loopback, cfg)
	require.NoError(t, err)
	closeLater(t, l)
	return l
}

func connect(t testing.TB, m *stream.Mux, l net.Listener) (dialed, accepted *stream.Conn) {
	address, err := l.Addr().(stream.Addr).Name.MarshalText()
	require.NoError(t, err)
	a, err := m.Dial(t.Context(), string(address))
	require.NoError(t, err)
	closeLater(t, a)
	b, err := l.Accept()
	require.NoError(t, err)
	closeLater(t, b)
	return a.(*stream.Conn), b.(*stream.Conn)
}

func pair(t testing.TB, cfg stream.Config) (dialed, accepted *stream.Conn) {
	return connect(t, openMux(t, "", cfg), listen(t, cfg))
}

// An endpoint is one that the test owns.
type endpoint struct {
	fabric.Endpoint
	cq fabric.CQ
	av fabric.AddressVector
}

func openEndpoint(t testing.TB, cfg stream.Config, ec fabric.EndpointConfig) endpoint {
	return openEndpointOn(t, cfg, fabric.CQConfig{}, ec)
}

func openEndpointOn(t testing.TB, cfg stream.Config, qc fabric.CQConfig, ec fabric.EndpointConfig) endpoint {
	infos, err := fabric.Discover(cfg.Hints)
	require.NoError(t, err)
	domain, err := infos[0].Open()
	require.NoError(t, err)
	closeLater(t, domain)
	ec.CQ, err = domain.OpenCQ(qc)
	require.NoError(t, err)
	ec.Addresses, err = domain.OpenAddressVector()
	require.NoError(t, err)
	ep, err := domain.OpenEndpoint(ec)
	require.NoError(t, err)
	return endpoint{ep, ec.CQ, ec.Addresses}
}

func (e endpoint) mux(t testing.TB, cfg stream.Config) *stream.Mux {
	m, err := stream.NewMux(e.Endpoint, e.av, cfg)
	require.NoError(t, err)
	closeLater(t, m)
	return m
}

// startChild runs this program as a server, and connects to it. The provider
// "tcp" is the standard library's.
func startChild(t testing.TB, role string, cfg stream.Config) (net.Conn, *exec.Cmd) {
	return startChildWith(t, role, cfg, func(ctx context.Context, address string) (net.Conn, error) {
		if cfg.Hints.Provider == "tcp" {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		}
		return stream.Dial(ctx, address, cfg)
	})
}

func startChildWith(t testing.TB, role string, cfg stream.Config, dial func(context.Context, string) (net.Conn, error)) (net.Conn, *exec.Cmd) {
	provider := cfg.Hints.Provider
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), childVar+"="+role+"/"+provider, "GORACE=atexit_sleep_ms=0")
	cmd.Stderr = os.Stderr
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	var conn net.Conn
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if conn != nil {
			_ = conn.Close()
		}
	})
	address, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	address = strings.TrimSpace(address)

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	conn, err = dial(ctx, address)
	require.NoError(t, err)
	return conn, cmd
}

const (
	farewellSize = 400 << 10
	floodSize    = 3 << 20 // more than a link has credit for
)

func child(role, provider string) error {
	go func() { // ends with the parent
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	var l net.Listener
	var err error
	if provider == "tcp" {
		l, err = net.Listen("tcp", loopback)
	} else {
		cfg := config(provider)
		if role == "hear flood" {
			cfg.Window = floodSize
		}
		l, err = stream.Listen(loopback, cfg)
	}
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	conn, err := l.Accept()
	if err != nil {
		return err
	}
	switch role {
	case "sink":
		return sink(conn)
	case "hear flood":
		got, err := io.ReadAll(conn)
		if err == nil && !bytes.Equal(got, pattern(1, floodSize)) {
			err = errors.New("the bytes differ")
		}
		return err
	case "farewell": // exits with the endpoint still open
		if _, err := conn.Write(pattern(1, farewellSize)); err != nil {
			return err
		}
		return conn.Close()
	case "half farewell":
		if _, err := conn.Write(pattern(1, farewellSize)); err != nil {
			return err
		}
		return conn.(*stream.Conn).CloseWrite()
	case "hear a byte": // exits with the connection open
		_, err := conn.Read(make([]byte, 1))
		return err
	}
	// The wrappers hide TCP's splice, so that both kinds do the same work.
	if _, err := io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}); err != nil {
		return err
	}
	return conn.Close()
}
