package faults

import (
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

// listeners counts this process's listening sockets, of any family.
func listeners() (n int) {
	for fd := range 1024 {
		accepts, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
		n += accepts
	}
	return n
}

func TestDialOnlyOpensNoPort(t *testing.T) {
	t.Parallel()
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		if !testenv.Isolate(t) {
			return
		}
		server := testenv.Open(t, p, testenv.NodeConfig{})
		server.ServeEcho()
		before := listeners()
		require.Positive(t, before)
		client := testenv.Open(t, p, testenv.NodeConfig{Endpoint: fabric.EndpointConfig{DialOnly: true}})
		client.Ping(client.Insert(server.Name()), someSizes...)
		require.Equal(t, before, listeners())

		_, err := testenv.TryOpen(t, p, testenv.NodeConfig{Endpoint: fabric.EndpointConfig{DialOnly: true, Listen: ":7000"}})
		require.ErrorIs(t, err, fabric.ErrInvalid)
	})
}
