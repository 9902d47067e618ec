package dispatch_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/prov/sockets"
	"github.com/weft-fabric/weft/util/dispatch"
)

func must[T any](v T, err error) T { // any: it only passes v on
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// A handler answers a request with a blocking send. The endpoint is its own peer.
func Example() {
	domain, ep, self := openSelf()

	const question, answer = 1, 2
	request := make([]byte, 64)
	var d *dispatch.Dispatcher
	d = must(dispatch.New(ep, dispatch.Config{Handler: func(ctx context.Context, c fabric.Completion) {
		check(c.Err)
		check(d.Send(ctx, bytes.ToUpper(request[:c.Len]), fabric.SendOp{To: c.Peer, Tag: answer}))
	}}))
	ctx := context.Background()
	check(d.PostRecv(ctx, request, fabric.RecvOp{Tag: question}))

	reply := make([]byte, 64)
	check(d.Send(ctx, []byte("hello"), fabric.SendOp{To: self, Tag: question}))
	c := must(d.Recv(ctx, reply, fabric.RecvOp{From: self, Tag: answer}))
	fmt.Println(string(reply[:c.Len]))

	check(d.Wait(ctx))
	check(domain.Close())
	// Output: HELLO
}

// openSelf opens an endpoint that is its own peer.
func openSelf() (fabric.Domain, fabric.Endpoint, fabric.Peer) {
	hints := fabric.Hints{Config: fabric.DomainConfig{Interface: "lo"}}
	domain := must(must(fabric.Query(sockets.Provider(), hints)).Open())
	av := must(domain.OpenAddressVector())
	ep := must(domain.OpenEndpoint(fabric.EndpointConfig{CQ: must(domain.OpenCQ(fabric.CQConfig{})), Addresses: av}))
	return domain, ep, must(av.Insert(ep.Name()))
}

// A client gives up on a request. The reply comes later, and is dropped.
func ExampleDispatcher_Call() {
	domain, ep, server := openSelf()
	d := must(dispatch.New(ep, dispatch.Config{}))
	ctx := context.Background()

	const replyBit = 1 << 63 // a reply has its request's tag, and this bit
	check(d.PostRecv(ctx, nil, fabric.RecvOp{Tag: replyBit, Ignore: replyBit - 1, Flags: fabric.Discard}))

	reply := make([]byte, 64)
	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	_, err := d.Call(brief, []byte("hello"), fabric.SendOp{To: server, Tag: 1}, reply, fabric.RecvOp{From: server, Tag: replyBit | 1})
	fmt.Println("timed out:", errors.Is(err, context.DeadlineExceeded))

	// The server's large reply needs a receive, and yet its send ends.
	check(d.Send(ctx, make([]byte, 1<<20), fabric.SendOp{To: server, Tag: replyBit | 1}))
	fmt.Println("discarded:", ep.Stats().Discarded)

	check(domain.Close())
	// Output:
	// timed out: true
	// discarded: 1
}
