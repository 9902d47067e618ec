package dispatch_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/shm"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/dispatch"
)

const childVar = "DISPATCH_TEST_CHILD"

func TestMain(m *testing.M) {
	role := os.Getenv(childVar)
	if role == "" {
		goleak.VerifyTestMain(m)
		return
	}
	go func() { // ends with the parent
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	n, err := openNode(sockets.Provider(), fabric.CQConfig{}, fabric.EndpointConfig{})
	if err == nil && role == "panic" {
		err = panicInHandler(n)
	} else if err == nil {
		err = echo(n, role)
	}
	fmt.Fprintln(os.Stderr, "child:", err)
	os.Exit(1)
}

func childCommand(t testing.TB, role string) *exec.Cmd {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), childVar+"="+role)
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	return cmd
}

var smallest = fabric.EndpointConfig{SendQueue: 1, RecvQueue: 1, Window: 1, Depth: 1, Announcements: 1}

// released is a provider without requests.
var released = testenv.Released(sockets.Provider())

func eachProvider(t *testing.T, test func(*testing.T, fabric.Provider)) {
	for _, p := range []fabric.Provider{sockets.Provider(), shm.Provider()} {
		t.Run(p.Name(), func(t *testing.T) { test(t, p) })
	}
	t.Run("released", func(t *testing.T) { test(t, released) })
}

type node struct {
	domain fabric.Domain
	cq     fabric.CQ
	av     fabric.AddressVector
	ep     fabric.Endpoint
	peer   fabric.Peer // the other one of a pair
}

func openNode(p fabric.Provider, qc fabric.CQConfig, ec fabric.EndpointConfig) (*node, error) {
	hints := fabric.Hints{Config: fabric.DomainConfig{Interface: "lo"}}
	if ec == smallest {
		hints.Config.UnexpectedBytes = 1
	}
	info, err := fabric.Query(p, hints)
	if err != nil {
		return nil, err
	}
	n := new(node)
	if n.domain, err = info.Open(); err != nil {
		return nil, err
	}
	if n.cq, err = n.domain.OpenCQ(qc); err != nil {
		return nil, err
	}
	if n.av, err = n.domain.OpenAddressVector(); err != nil {
		return nil, err
	}
	ec.CQ, ec.Addresses = n.cq, n.av
	n.ep, err = n.domain.OpenEndpoint(ec)
	return n, err
}

func newNode(t testing.TB, p fabric.Provider, qc fabric.CQConfig, ec fabric.EndpointConfig) *node {
	if ec == smallest {
		qc.Size = 1
	}
	n, err := openNode(p, qc, ec)
	require.NoError(t, err)
	t.Cleanup(func() { _ = n.domain.Close() })
	return n
}

func introduce(t testing.TB, a, b *node) {
	var err error
	a.peer, err = a.av.Insert(b.ep.Name())
	require.NoError(t, err)
	b.peer, err = b.av.Insert(a.ep.Name())
	require.NoError(t, err)
}

func pair(t testing.TB, p fabric.Provider, ec fabric.EndpointConfig) (a, b *node) {
	a, b = newNode(t, p, fabric.CQConfig{}, ec), newNode(t, p, fabric.CQConfig{}, ec)
	introduce(t, a, b)
	return a, b
}

func (n *node) dispatcher(t testing.TB, cfg dispatch.Config) *dispatch.Dispatcher {
	d, err := dispatch.New(n.ep, cfg)
	require.NoError(t, err)
	t.Cleanup(func() {
		_, _ = d.Close(), n.ep.Close()
		require.NoError(t, d.Wait(context.Background()))
	})
	return d
}
