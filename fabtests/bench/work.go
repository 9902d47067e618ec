package bench

import (
	"fmt"
	"unsafe" // only to learn a buffer's address, and align it

	"github.com/weft-fabric/weft/fabric"
)

// Tags, above those of a link.
const (
	tagControl = iota
	tagData
	tagReply
)

// A work is one test, prepared on one node.
type work struct {
	step func()
	// result is where this node's payload arrives, if any does. It is cleared
	// before each round, and check looks at it after the last.
	result []byte
	check  func() error
	close  func() error
}

const pageSize = 4096

// aligned returns a buffer on the Go heap that starts a page.
func aligned[T byte | float64](n int) []T {
	var element T
	size := int(unsafe.Sizeof(element))
	buf := make([]T, n+pageSize/size)
	skip := int(-uintptr(unsafe.Pointer(&buf[0]))%pageSize) / size
	return buf[skip : skip+n : skip+n]
}

// pattern is a rank's byte at an offset. It is never zero, and its period is
// prime, so that a missing or misplaced piece shows.
func pattern(rank, i int) byte { return byte(1 + (i+100*rank)%251) }

// buffers returns this rank's payload, and a work that expects the other's if
// this rank is the one that receives.
func (l *link) buffers(size int, receives bool) (out, in []byte, w work) {
	out, in = aligned[byte](size), aligned[byte](size)
	for i := range out {
		out[i] = pattern(l.rank, i)
	}
	if receives {
		w.result = in
		w.check = func() error {
			for i, b := range in {
				if want := pattern(1-l.rank, i); b != want {
					return fmt.Errorf("%w: byte %d of %d is %#02x, not %#02x", errPayload, i, size, b, want)
				}
			}
			return nil
		}
	}
	return out, in, w
}

func pingPong(l *link, size int) (work, error) {
	out, in, w := l.buffers(size, true)
	outgoing, incoming := l.post(out, tagData), l.post(in, tagData)
	ep, send, recv := l.data, outgoing.send, incoming.recv
	w.step = func() {
		if ep.Recv(in, recv) == nil {
			l.recvs++
		} else {
			l.recv(incoming, 1) // which deals with a refusal
		}
		if l.rank == 1 {
			l.await(&l.recvs)
		}
		if ep.Send(out, send) == nil {
			l.sends += outgoing.ends
		} else {
			l.send(outgoing, 1)
		}
		l.await(&l.sends)
		l.await(&l.recvs)
	}
	return w, nil
}

func windows(l *link, size int) (work, error) {
	out, in, w := l.buffers(size, l.rank == 1)
	outgoing, incoming := l.post(out, tagData), l.post(in, tagData)
	reply := l.post(make([]byte, 8), tagReply)
	w.step = func() {
		if l.rank == 0 {
			l.recv(reply, 1)
			l.send(outgoing, window)
		} else {
			l.recv(incoming, window)
			l.await(&l.recvs)
			l.send(reply, 1)
		}
		l.await(&l.sends)
		l.await(&l.recvs)
	}
	return w, nil
}

// remoteAccess prepares windows of writes or reads on rank 1's memory. After each
// window, 8 bytes tell rank 1 that rank 0 is still at work.
func remoteAccess(right fabric.Access) func(*link, int) (work, error) {
	return func(l *link, size int) (work, error) {
		writes := right == fabric.RemoteWrite
		receives := writes == (l.rank == 1)
		buf, in, w := l.buffers(size, receives)
		if receives {
			buf = in
		}
		notice := l.post(make([]byte, 8), tagReply)
		if l.rank == 1 {
			w.step = func() {
				l.recv(notice, 1)
				l.await(&l.recvs)
			}
			err := l.expose(&w, buf, right)
			return w, err
		}
		op := fabric.RMAOp{Peer: l.peer, Context: l.sendContext}
		access := l.ep.Read
		if writes {
			access = l.ep.Write
		}
		w.step = func() {
			for range window {
				l.sends++
				for err := access(buf, op); err != nil && l.again(err); {
					err = access(buf, op)
				}
			}
			l.await(&l.sends)
			l.send(notice, 1)
		}
		_, handle := l.hear()
		if l.err != nil {
			return w, l.err
		}
		return w, op.Region.UnmarshalBinary(handle)
	}
}

// expose registers buf, and sends its handle to rank 0.
func (l *link) expose(w *work, buf []byte, right fabric.Access) error {
	region, err := l.ep.Register(buf, fabric.RegionConfig{Access: right})
	if err != nil {
		return err
	}
	w.close = region.Close
	handle, err := region.Handle().MarshalBinary()
	if err == nil {
		l.tell(0, handle)
	}
	return err
}

func registration(right fabric.Access) func(*link, int) (work, error) {
	return func(l *link, size int) (work, error) {
		buf, _, w := l.buffers(size, false)
		w.step = func() {
			region, err := l.ep.Register(buf, fabric.RegionConfig{Access: right})
			if err == nil {
				err = region.Close()
			}
			if err != nil {
				l.fail(err)
			}
			if l.polls++; l.polls == 0 {
				l.fail(l.ctx.Err())
			}
		}
		return w, nil
	}
}
