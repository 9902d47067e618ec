// Rpc is a service in Mercury's style. A call is one small message each way, and the server
// moves its bulk data by remote access, when it is ready for it.
//
//	go run ./examples/rpc -listen 127.0.0.1:7000          # SIGINT or SIGTERM drains it
//	go run ./examples/rpc -dial 127.0.0.1:7000 <in >out   # turns its input to upper case
//
// To restart the server, signal it and start its successor: no call is lost, and none runs
// twice. If RPC_KEY is set, the server admits only clients that have the same.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

func main() {
	listen := flag.String("listen", "", "serve on this `host:port`")
	dial := flag.String("dial", "", "call the server on this `host:port`")
	timeout := flag.Duration("timeout", 10*time.Second, "the `time` allowed for a call, or for draining")
	flag.Parse()
	var err error
	switch key := os.Getenv("RPC_KEY"); {
	case (*listen == "") == (*dial == ""):
		err = errors.New("want either -listen or -dial")
	case *listen != "":
		err = serve(*listen, key, *timeout)
	default:
		err = callUpper(*dial, key, *timeout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(address, key string, drain time.Duration) error {
	signalled, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	s, err := listen(fabric.Hints{}, address, key, map[string]procedure{"upper": upper})
	if err != nil {
		return err
	}
	fmt.Println("listening on", s.ep.Name())
	<-signalled.Done()
	stop()
	ctx, cancel := context.WithTimeout(context.Background(), drain)
	defer cancel()
	return s.shutdown(ctx)
}

// upper changes the caller's bulk data in place, piece by piece, so that its size costs the server nothing.
// Its output is the number of letters that it changed.
func upper(ctx context.Context, c *call) ([]byte, error) {
	const pieceSize = 1 << 20
	size, changed := c.Bulk.Len(), 0
	buf := make([]byte, min(size, pieceSize))
	for at := uint64(0); at < size; at += pieceSize {
		piece := buf[:min(size-at, pieceSize)]
		if err := c.pull(ctx, piece, at); err != nil {
			return nil, err
		}
		for i, b := range piece {
			if 'a' <= b && b <= 'z' {
				piece[i] = b - 'a' + 'A'
				changed++
			}
		}
		if err := c.push(ctx, piece, at); err != nil {
			return nil, err
		}
	}
	return fmt.Append(nil, changed), nil
}

func callUpper(address, key string, timeout time.Duration) error {
	server, err := fabric.ParseName(address)
	if err != nil {
		return err
	}
	data, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	c := &client{server: server.WithKey(key)}
	defer c.close()
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	changed, err := c.call(ctx, "upper", nil, data)
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "%s letters changed\n", changed)
	_, err = os.Stdout.Write(data)
	return err
}
