package main

import (
	"runtime"

	"github.com/weft-fabric/weft/fabric"
)

const large = 1<<20 + 3 // always announced

// sizes lie on both sides of the limits for injects and for eager messages.
var sizes = []int{0, 1, 8, 100, 4096, 4097, 16 << 10, 16<<10 + 1, 64 << 10, 64<<10 + 1, large}

var messageChecks = []check{
	{"tagged messages", sendEachSize(0), receiveEachSize(0)},
	{"untagged messages", sendEachSize(fabric.Untagged), receiveEachSize(fabric.Untagged)},
	{"messages with data", sendEachSize(withData), receiveEachSize(0)},
	{"delivered messages", sendEachSize(fabric.Delivered), receiveEachSize(0)},
	{"delivery before the receive", deliverUnmatched, receiveDelivered},
	{"bursts of injects", injectBursts, receiveBursts},
	{"truncation", sendEachSize(0), receiveHalves},
	{"cancelling an announced send", cancelAnnounced, missCancelled},
}

func tagFor(size int, flags fabric.Flags) uint64 {
	if flags&fabric.Untagged != 0 {
		return 0
	}
	return 1<<63 | uint64(size)
}

func dataFor(size int) uint64 { return uint64(size) * 0x0101010101010101 }

func (n *node) send(size int, flags fabric.Flags) {
	must(n.ep.Send(pattern(size, size), fabric.SendOp{To: n.peer, Tag: tagFor(size, flags), Data: dataFor(size), Flags: flags}))
	n.ok(fabric.OpSend)
}

func (n *node) receive(size int, flags fabric.Flags) {
	buf, tag := make([]byte, size), tagFor(size, flags)
	must(n.ep.Recv(buf, fabric.RecvOp{From: n.peer, Tag: tag, Flags: flags}))
	// No field that the release lacks may be set, since one side is the release.
	want := fabric.Completion{Op: fabric.OpRecv, Peer: n.peer, Tag: tag, Data: dataFor(size), Len: size, Size: size}
	equal("the completion", n.ok(fabric.OpRecv), want)
	holds(buf, size, size)
}

func sendEachSize(flags fabric.Flags) func(*node) {
	return func(n *node) {
		for _, size := range sizes {
			n.send(size, flags)
		}
	}
}

func receiveEachSize(flags fabric.Flags) func(*node) {
	return func(n *node) {
		for _, size := range sizes {
			n.receive(size, flags)
		}
	}
}

func deliverUnmatched(n *node) {
	n.send(8, fabric.Delivered)
	n.meet()
}

func receiveDelivered(n *node) {
	n.meet()
	equal("whether the message is there", n.waiting(tagFor(8, 0)), true)
	n.receive(8, 0)
}

func (n *node) waiting(tag uint64) bool {
	_, found, err := n.ep.Peek(fabric.RecvOp{Tag: tag})
	must(err)
	return found
}

// The injects fill the default window several times, and fit the send queue.
const injects = 5000

func injectSize(i int) int { return []int{8, 8, 8, 0, 24, 300, 4096}[i%7] }

func injectBursts(n *node) {
	for i := range injects {
		must(n.ep.Send(pattern(i, injectSize(i)), fabric.SendOp{To: n.peer, Tag: uint64(i), Flags: fabric.Inject}))
	}
	must(n.ep.Flush(n.ctx, n.peer))
}

func receiveBursts(n *node) {
	buf := make([]byte, 4096)
	for i := range injects {
		must(n.ep.Recv(buf, fabric.RecvOp{Ignore: ^uint64(0)}))
		c := n.ok(fabric.OpRecv)
		equal("the tag", c.Tag, uint64(i))
		holds(buf[:c.Len], i, injectSize(i))
	}
}

func receiveHalves(n *node) {
	for _, size := range sizes {
		buf := make([]byte, size/2)
		must(n.ep.Recv(buf, fabric.RecvOp{Tag: tagFor(size, 0)}))
		c := n.next(fabric.OpRecv)
		if size > 0 {
			fails(c.Err, fabric.ErrTruncated)
		}
		equal("the full length", c.Size, size)
		holds(buf[:c.Len], size, size/2)
	}
}

func cancelAnnounced(n *node) {
	must(n.ep.Send(make([]byte, large), fabric.SendOp{To: n.peer, Tag: tagFor(large, 0), Context: 1}))
	n.meet()
	must(n.ep.Cancel(1))
	fails(n.next(fabric.OpSend).Err, fabric.ErrCanceled)
	n.meet()
	n.send(large, 0)
}

func missCancelled(n *node) {
	for !n.waiting(tagFor(large, 0)) {
		must(n.ctx.Err())
		runtime.Gosched()
	}
	n.meet()
	n.meet()
	n.receive(large, 0)
}
