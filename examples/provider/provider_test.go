package unixprov

import (
	"context"
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/fabtests"
)

func TestUnixConformance(t *testing.T) { fabtests.Test(t, Provider(), fabtests.Options{}) }

// The conformance suite cannot fill a backlog, since it does not know the medium.
func TestFullBacklogOnlyDelaysADial(t *testing.T) {
	domain := must(must(fabric.Query(Provider(), fabric.Hints{})).Open())
	defer func() { _ = domain.Close() }() // a link that is still up may be reported as lost
	addresses := must(domain.OpenAddressVector())
	open := func() fabric.Endpoint {
		cq := must(domain.OpenCQ(fabric.CQConfig{ManualProgress: true}))
		return must(domain.OpenEndpoint(fabric.EndpointConfig{CQ: cq, Addresses: addresses}))
	}
	client, server := open(), open()

	for full := false; !full; {
		fd := must(unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|socketFlags, 0))
		err := unix.Connect(fd, &unix.SockaddrUnix{Name: server.Name().Parts().Addresses[0].Addr})
		must(0, unix.Close(fd))
		if full = errors.Is(err, unix.EAGAIN); !full {
			must(0, err)
		}
	}

	request := must(client.NewRequest())
	must(0, client.Send([]byte("late"), fabric.SendOp{To: must(addresses.Insert(server.Name())), Request: request}))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for !request.Done() && ctx.Err() == nil {
		must(0, errors.Join(client.Progress(), server.Progress()))
	}
	if _, err := request.Wait(ctx); err != nil {
		t.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
