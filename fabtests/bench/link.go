package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
)

// A link is the traffic of one measurement. Its first error sticks and ends all
// waits, which keeps the steps free of checks.
type link struct {
	*Node
	ctx  context.Context
	rank int // 0 measures, 1 serves
	peer fabric.Peer
	// tags is added to every tag. It is random, so that the wildcard receives
	// match nothing from other clients.
	tags uint64

	data            fabric.Endpoint // for the payload: see datagram.go
	dataPeer, group fabric.Peer

	sendContext, recvContext uint64 // unique, so that what an earlier link left is ignored
	sends, recvs             int    // unfinished
	controls                 int    // unfinished receives of control messages
	control                  fabric.Completion
	err                      error
	lost                     bool         // the fabric has reported the link down
	release                  func() error // frees what the work holds

	polls   uint8     // wraps, to look up from polling now and then
	active  bool      // something completed since the last look
	lastUse time.Time // the last look that found active set
	asleep  bool      // wait in the CQ, in place of polling
	nap     context.Context
	endNap  context.CancelFunc
}

func (n *Node) newLink(ctx context.Context, rank int, peer fabric.Peer, tags uint64) *link {
	n.contexts += 3
	l := &link{
		Node: n, ctx: ctx, rank: rank, peer: peer, tags: tags,
		sendContext: n.contexts - 2, recvContext: n.contexts - 1,
		lastUse: time.Now(), asleep: n.cfg.Blocking,
	}
	l.nap, l.endNap = context.WithTimeout(ctx, napLength)
	return l
}

func (l *link) controlContext() uint64 { return l.recvContext + 1 }

// close returns the link's error. After one, it takes back what is still posted,
// and disconnects, which tells the other node.
func (l *link) close() error {
	l.endNap()
	if l.err != nil {
		// Each of these fails only if there is nothing left to undo.
		if !l.lost { // or else a link that is up is already the next measurement's
			_ = l.ep.Disconnect(l.peer)
			l.forget(l.peer)
		}
		for _, id := range []uint64{l.sendContext, l.recvContext, l.controlContext()} {
			_ = l.ep.Cancel(id)
		}
	}
	if l.release != nil {
		l.fail(l.release())
	}
	return l.err
}

func (l *link) fail(err error) {
	if l.err == nil {
		l.err = err
	}
}

// again deals with a refused post, and reports whether to try once more.
func (l *link) again(err error) bool {
	if !errors.Is(err, fabric.ErrAgain) {
		l.fail(err)
		return false
	}
	// Room may come with no completion to wake a sleeper.
	l.poll()
	if l.asleep {
		runtime.Gosched()
	}
	return l.err == nil
}

// A post is a send or a receive that is described once, and made many times.
type post struct {
	buf  []byte
	send fabric.SendOp
	recv fabric.RecvOp
	ends int // the completions of one send
}

func (l *link) post(buf []byte, tag uint64) *post {
	p := &post{
		buf: buf, ends: 1,
		send: fabric.SendOp{To: l.dataPeer, Tag: l.tags + tag, Context: l.sendContext},
		recv: fabric.RecvOp{Tag: l.tags + tag, Context: l.recvContext},
	}
	if len(buf) <= l.injectSize {
		p.send.Flags, p.ends = fabric.Inject, 0
	}
	return p
}

func (l *link) send(p *post, times int) {
	ep, buf, op := l.data, p.buf, p.send
	for l.sends += times * p.ends; times > 0; {
		if err := ep.Send(buf, op); err == nil || !l.again(err) {
			times--
		}
	}
}

func (l *link) recv(p *post, times int) {
	ep, buf, op := l.data, p.buf, p.recv
	for l.recvs += times; times > 0; {
		if err := ep.Recv(buf, op); err == nil || !l.again(err) {
			times--
		}
	}
}

// await makes progress until one of the link's counts is zero.
func (l *link) await(unfinished *int) {
	cq, done := l.cq, &l.done
	for *unfinished > 0 && l.err == nil {
		if l.asleep {
			l.sleep()
			continue
		}
		n, err := cq.Read(done[:])
		received := 0
		for received < n && done[received].Context == l.recvContext && done[received].Err == nil {
			received++
		}
		if n > 0 && received == n {
			l.recvs -= n
			l.active = true
			continue
		}
		if l.polls++; n != 0 || err != nil || l.crowded || l.polls == 0 {
			l.polled(n, err)
		}
	}
}

func (l *link) poll() {
	l.polls++
	l.polled(l.cq.Read(l.done[:]))
}

func (l *link) polled(n int, err error) {
	switch {
	case err != nil:
		l.fail(err)
	case n > 0:
		l.complete(l.done[:n])
	case l.crowded:
		runtime.Gosched()
		yieldCPU()
	}
	if l.polls == 0 {
		l.look()
	}
}

// sleep waits for a completion. One context serves for a whole nap, since each
// costs allocations.
func (l *link) sleep() {
	n, err := l.cq.Wait(l.nap, l.done[:])
	l.complete(l.done[:n])
	if err != nil && !errors.Is(err, l.nap.Err()) {
		l.fail(err)
	} else if l.nap.Err() != nil {
		l.nap, l.endNap = context.WithTimeout(l.ctx, napLength)
		l.look()
	} else if l.active {
		l.asleep = l.cfg.Blocking
	}
}

func (l *link) complete(done []fabric.Completion) {
	for i := range done {
		c := &done[i]
		switch c.Context {
		case l.sendContext:
			l.sends--
		case l.recvContext:
			l.recvs--
		case l.controlContext():
			l.controls--
			l.control = *c
		default:
			if c.Op == fabric.OpPeerLost && c.Peer == l.peer {
				l.lost = true
				l.fail(cmp.Or(c.Err, fabric.ErrPeerLost))
			}
			l.note(c)
			continue
		}
		l.active = true
		if c.Err != nil {
			l.lost = l.lost || errors.Is(c.Err, fabric.ErrPeerLost)
			l.fail(c.Err)
		}
	}
}

// look notices an ended context, and a peer that has gone silent.
func (l *link) look() {
	now := time.Now()
	if l.active {
		l.active, l.lastUse = false, now
	}
	silence := now.Sub(l.lastUse)
	l.asleep = l.cfg.Blocking || silence > pollLimit
	if !l.asleep && !l.pinned && silence > yieldLimit {
		yieldCPU() // the scheduler may have put the other node behind us
	}
	if err := l.ctx.Err(); err != nil {
		l.fail(err)
	} else if silence > lossLimit && l.cfg.medium() != 0 && l.recvs > 0 {
		l.fail(errLoss)
	} else if silence > silenceLimit || silence > turnLimit && len(l.requests) > 0 {
		l.fail(fmt.Errorf("nothing came for %v: the other side is stopped, busy with another client, or no benchmark", silence.Round(time.Second)))
	}
}

func yieldCPU() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
