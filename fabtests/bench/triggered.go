package bench

import "github.com/weft-fabric/weft/fabric"

// triggeredPingPong is pingPong, in which rank 1 posts each answer ahead, to wait for its receive.
func triggeredPingPong(l *link, size int) (work, error) {
	if l.rank == 0 {
		return pingPong(l, size)
	}
	out, in, w := l.buffers(size, true)
	came, err := l.ep.OpenCounter()
	if err != nil {
		return w, err
	}
	answer, incoming := l.post(out, tagData).send, l.post(in, tagData)
	answer.Flags, incoming.recv.Flags, incoming.recv.Counter = 0, fabric.Report, came
	when := fabric.Trigger{Counter: came}
	w.close = came.Close
	w.step = func() {
		when.Threshold++
		l.sends++
		l.fail(l.ep.SendAfter(when, out, answer)) // only one is pending, so there is room
		l.recv(incoming, 1)
		l.await(&l.recvs)
		l.await(&l.sends)
	}
	return w, nil
}
