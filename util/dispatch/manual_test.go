package dispatch_test

import (
	"bytes"
	"context"
	"errors"
	"log"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/util/dispatch"
)

// serve is the handler example of docs/blocking.md.
func serve(ctx context.Context, ep fabric.Endpoint, buf []byte, answer func([]byte) []byte) (d *dispatch.Dispatcher, err error) {
	d, err = dispatch.New(ep, dispatch.Config{Handler: func(ctx context.Context, c fabric.Completion) {
		if c.Op != fabric.OpRecv {
			return
		}
		var reply []byte // empty if the request was too large
		if c.Err == nil {
			reply = answer(buf[:c.Len])
		}
		// Also after an error, which concerns one request alone.
		if err := d.PostRecv(ctx, buf, fabric.RecvOp{}); err != nil {
			return // the dispatcher is closed
		}
		if c.Err == nil || errors.Is(c.Err, fabric.ErrTruncated) {
			if err := d.Send(ctx, reply, fabric.SendOp{To: c.Peer}); err != nil {
				log.Print(err)
			}
		}
	}})
	if err == nil {
		err = d.PostRecv(ctx, buf, fabric.RecvOp{})
	}
	return d, err
}

func TestServeIsTheManualsExample(t *testing.T) {
	page, err := os.ReadFile("../../docs/blocking.md")
	require.NoError(t, err)
	source, err := os.ReadFile("manual_test.go")
	require.NoError(t, err)
	sample := regexp.MustCompile("(?s)## Handlers\n.*?```go\n(.*?)\n```").FindSubmatch(page)
	require.NotNil(t, sample)
	require.Contains(t, string(source), "{\n\t"+strings.ReplaceAll(string(sample[1]), "\n", "\n\t")+"\n\treturn d, err")
}

func TestManualsHandlerOutlivesAnOversizedRequest(t *testing.T) {
	eachProvider(t, func(t *testing.T, p fabric.Provider) {
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		defer cancel()
		a, b := pair(t, p, fabric.EndpointConfig{})
		server, err := serve(ctx, b.ep, make([]byte, 8), bytes.ToUpper)
		require.NoError(t, err)
		client, reply := a.dispatcher(t, dispatch.Config{}), make([]byte, 8)
		for _, c := range [][2]string{{"one", "ONE"}, {"much too long", ""}, {strings.Repeat("x", 1<<20), ""}, {"two", "TWO"}} {
			got, err := client.Call(ctx, []byte(c[0]), fabric.SendOp{To: a.peer}, reply, fabric.RecvOp{From: a.peer})
			require.NoError(t, err)
			require.Equal(t, c[1], string(reply[:got.Len]))
		}
		require.NoError(t, b.ep.Close())
		require.NoError(t, server.Wait(ctx))
	})
}
