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

func TestPortRange(t *testing.T) {
	t.Parallel()
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		if !testenv.Isolate(t) {
			return
		}
		cfgs := []testenv.NodeConfig{listening(":0"), listening(":0"), listening(":0")}
		if p.Name() != "shm" { // whose ephemeral names have no port
			cfgs[1], cfgs[2] = testenv.NodeConfig{}, choosing("lo")
		}
		var ports []string
		for i := range cfgs {
			cfgs[i].Domain.PortRange = "7000-7002"
			name := testenv.Open(t, p, cfgs[i]).Name().String()
			ports = append(ports, name[len(name)-5:])
		}
		require.ElementsMatch(t, []string{":7000", ":7001", ":7002"}, ports)
		for _, cfg := range cfgs {
			_, err := testenv.TryOpen(t, p, cfg)
			require.ErrorIs(t, err, unix.EADDRINUSE)
			require.ErrorContains(t, err, "WEFT_PORT_RANGE")
		}
		cfgs[0].Endpoint.Listen = ":8000"
		require.Equal(t, "127.0.0.1:8000", testenv.Open(t, p, cfgs[0]).Name().String())
	})
}
