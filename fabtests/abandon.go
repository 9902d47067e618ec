package fabtests

import (
	"bytes"
	"errors"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

func abandonCases() []*spec {
	const iff = " ends while the peer is stopped, and is received, whole, if and only if it succeeds"
	return []*spec{
		{name: "abandon/send-unmatched", guarantee: peekClaimCancel, variants: stoppable, body: abandonSends(unmatched),
			checks: "a cancelled send that no receive awaits" + iff},
		{name: "abandon/send-awaited", guarantee: peekClaimCancel, variants: stoppable, body: abandonSends(awaited),
			checks: "a cancelled send whose receive is posted" + iff},
		{name: "abandon/send-claimed", guarantee: peekClaimCancel, variants: stoppable, body: abandonSends(claimed),
			checks: "a cancelled send that has been claimed" + iff},
		{name: "abandon/send-begun", guarantee: peekClaimCancel, variants: stoppable, body: abandonSends(begun),
			checks: "a cancelled send that is partly sent" + iff},
		{name: "abandon/receive", guarantee: peekClaimCancel, variants: stoppable, needs: fabric.Messages, body: abandonReceives(0),
			checks: "a cancelled receive ends while its sender is stopped, and the next gets the message, ahead of later ones"},
		{name: "abandon/multi", guarantee: peekClaimCancel, variants: stoppable, needs: fabric.Messages | fabric.MultiRecv,
			body:   abandonReceives(fabric.Multi),
			checks: "a cancelled Multi buffer comes back while a sender is stopped, and the next receive gets that message"},
		{name: "abandon/retry", guarantee: peekClaimCancel, variants: stoppable, body: retryBriefly,
			checks: "a receive that is tried again and again, each time more briefly than its message takes, gets it in the end"},
		{name: "abandon/read", guarantee: peekClaimCancel, variants: stoppable, needs: fabric.RMA, body: abandonReads,
			checks: "a cancelled read ends while the target is stopped, and its buffer is not touched afterwards"},
		{name: "abandon/write", guarantee: peekClaimCancel, variants: stoppable, needs: fabric.RMA, body: abandonWrites,
			checks: "a cancelled write ends while the target is stopped, and nothing that its buffer holds afterwards is written"},
		{name: "abandon/atomic", guarantee: peekClaimCancel, variants: stoppable, needs: fabric.RMA | fabric.Atomics, body: abandonAtomic,
			checks: "a cancelled atomic ends while the target is stopped, and takes effect at most once"},
	}
}

// abandoned is the context, the tag and the pattern of the operation that is cancelled.
const abandoned = 7

// besideOthers runs steps while rank 0 has a send and a receive pending, which they must spare.
func (r *rank) besideOthers(steps func()) {
	const bystander = 99
	r.greet()
	in := make([]byte, 8)
	r.on(0, func() {
		r.send(pattern(bystander, large), fabric.SendOp{To: r.other, Tag: bystander, Context: bystander})
		r.recv(in, fabric.RecvOp{From: r.other, Tag: bystander, Context: bystander})
	})
	steps()
	r.both(func() {
		r.ok(fabric.OpSend, bystander)
		r.ok(fabric.OpRecv, bystander)
		r.holds(in, bystander)
		require.NoError(r, r.ep.Flush(r.ctx, r.other))
	}, func() {
		r.expect(r.other, bystander, large)
		r.give(r.other, bystander, 8)
	})
	require.Zero(r, r.ep.Stats().LinksLost)
}

// giveUp lets an operation get as far as it can, cancels it, and returns how it ended.
func (r *rank) giveUp(op fabric.Op) error {
	r.collect(r.within(r.moment()))
	r.cancelLate(abandoned)
	return r.take(op, abandoned).Err
}

// A stage is how far the receiver has come with a message, when it is stopped.
type stage int

const (
	unmatched stage = iota
	awaited
	claimed
	begun
)

// A trial is one message that is cancelled.
type trial struct {
	size   int
	halves bool
	flags  fabric.Flags
}

func (t trial) send(r *rank, buf []byte, op fabric.SendOp) {
	op.To, op.Context, op.Flags = r.other, abandoned, op.Flags|t.flags
	if t.halves {
		r.sendInHalves(buf, op)
	} else {
		r.send(buf, op)
	}
}

func abandonSends(at stage) func(*rank) {
	return func(r *rank) {
		big := r.beyondMedium()
		r.besideOthers(func() {
			for _, t := range []trial{
				{size: large}, {size: mib, halves: true}, {size: big}, {size: big, halves: true}, {size: mib + 1, halves: true},
				{size: 8, flags: fabric.Delivered}, {size: large, halves: true, flags: fabric.Delivered},
			} {
				r.abandonSend(at, t)
			}
		})
	}
}

func (r *rank) abandonSend(at stage, t trial) {
	const followUp = 1 // in Data
	buf, wanted := make([]byte, t.size), fabric.RecvOp{Tag: abandoned}
	send := func() { t.send(r, fill(buf, abandoned), fabric.SendOp{Tag: abandoned}) }
	if at == awaited {
		r.on(1, func() { r.recv(buf, wanted) })
	} else {
		r.both(send, func() {
			if at == claimed {
				wanted.Claimed = r.arrival(fabric.RecvOp{Tag: abandoned, Flags: fabric.Claim}).Ticket
			} else {
				r.arrival(wanted)
			}
		})
	}
	if at == begun {
		r.whileStill(1, func() { r.recv(buf, wanted) })
	}

	var err error
	r.whileStopped(func() {
		if at == awaited {
			send()
		}
		err = r.giveUp(fabric.OpSend)
		mark(buf)
		if err != nil && (t.flags&fabric.Delivered == 0 || !errors.Is(err, fabric.ErrUnconfirmed)) {
			require.ErrorIs(r, err, fabric.ErrCanceled, "%+v", t)
		}
	})
	succeeded, canceled := share(r, 0, err == nil), share(r, 0, errors.Is(err, fabric.ErrCanceled))

	r.both(func() {
		r.send(nil, fabric.SendOp{To: r.other, Tag: abandoned, Data: followUp})
		r.ok(fabric.OpSend, 0)
	}, func() {
		if at == unmatched || at == claimed {
			r.recv(buf, wanted)
		}
		c := r.take(fabric.OpRecv, 0)
		if c.Err != nil {
			require.Equal(r, claimed, at, "%+v: %v", t, c.Err)
			require.ErrorIs(r, c.Err, fabric.ErrCanceled)
		}
		received := c.Err == nil && c.Data != followUp
		require.False(r, received && canceled, "%+v was cancelled, and received", t)
		require.False(r, !received && succeeded, "%+v succeeded, and was not received", t)
		if received {
			require.Equal(r, t.size, c.Len)
			r.holds(buf, abandoned)
		}
		if c.Data != followUp {
			r.recv(nil, fabric.RecvOp{Tag: abandoned})
			require.EqualValues(r, followUp, r.ok(fabric.OpRecv, 0).Data)
		}
	})
}

func abandonReceives(flags fabric.Flags) func(*rank) {
	return func(r *rank) {
		big := r.beyondMedium()
		r.besideOthers(func() {
			for _, t := range []trial{{size: large}, {size: mib, halves: true}, {size: big, halves: true}} {
				r.abandonReceive(awaited, t, flags)
				r.abandonReceive(begun, t, flags)
			}
		})
	}
}

func (r *rank) abandonReceive(at stage, t trial, flags fabric.Flags) {
	buf, end, ended := make([]byte, t.size), fabric.OpRecv, false
	recv := func() { r.recv(buf, fabric.RecvOp{Flags: fabric.Untagged | flags, Context: abandoned}) }
	if flags&fabric.Multi != 0 {
		end = fabric.OpRelease
	}
	r.both(func() { r.expect(r.other, 1, 1) }, func() {
		t.send(r, fill(buf, abandoned), fabric.SendOp{Flags: fabric.Untagged})
		r.send(nil, fabric.SendOp{To: r.other, Flags: fabric.Untagged | fabric.Inject})
		r.give(r.other, 1, 1)
	})
	if at == begun {
		r.whileStill(0, recv)
		r.whileStill(1, func() { r.collect(r.within(r.moment())) })
	}
	r.whileStopped(func() {
		if at != begun {
			recv()
		}
		err := r.giveUp(end)
		if ended = err == nil; end == fabric.OpRelease {
			ended = slices.ContainsFunc(r.got, func(c fabric.Completion) bool { return c.Context == abandoned })
			if ended {
				err = r.take(fabric.OpRecv, abandoned).Err
				ended = err == nil
			}
		}
		if ended {
			r.holds(buf, abandoned)
		} else if err != nil {
			require.ErrorIs(r, err, fabric.ErrCanceled, "%+v", t)
		}
		mark(buf)
	})
	r.both(func() {
		if !ended {
			again := make([]byte, t.size)
			r.recv(again, fabric.RecvOp{Flags: fabric.Untagged})
			require.Equal(r, t.size, r.ok(fabric.OpRecv, 0).Len, "the length of the first message")
			r.holds(again, abandoned)
		}
		r.recv(nil, fabric.RecvOp{Flags: fabric.Untagged})
		r.ok(fabric.OpRecv, 0)
		r.untouched(buf)
	}, func() { r.ok(fabric.OpSend, abandoned) })
}

func retryBriefly(r *rank) {
	r.besideOthers(func() {
		for _, size := range []int{mib, 4 * r.beyondMedium()} {
			buf := make([]byte, size)
			try := func(patience time.Duration) bool {
				r.recv(buf, fabric.RecvOp{Tag: abandoned})
				r.wait(r.within(patience))
				r.cancelLate(0)
				err := r.take(fabric.OpRecv, 0).Err
				if err != nil {
					require.ErrorIs(r, err, fabric.ErrCanceled)
				}
				return err == nil
			}
			r.both(func() { r.arrival(fabric.RecvOp{Tag: abandoned}) },
				func() { r.sendInHalves(fill(buf, abandoned), fabric.SendOp{To: r.other, Tag: abandoned}) })
			got := false
			r.whileStopped(func() { got = try(time.Millisecond) || try(2*time.Millisecond) })
			r.both(func() {
				for !got {
					require.NoError(r, r.ctx.Err(), "trying to receive")
					got = try(100 * time.Microsecond)
				}
				r.holds(buf, abandoned)
			}, func() { r.ok(fabric.OpSend, 0) })
		}
	})
}

// giveUpAccess is giveUp for a remote access. A device may have done it without the target.
func (r *rank) giveUpAccess(op fabric.Op) error {
	err := r.giveUp(op)
	if err != nil && (op == fabric.OpRead || !errors.Is(err, fabric.ErrUnconfirmed)) {
		require.ErrorIs(r, err, fabric.ErrCanceled)
	}
	return err
}

func abandonReads(r *rank) {
	size := r.beyondMedium()
	t := r.expose(size, fabric.RegionConfig{Access: fabric.RemoteRead})
	r.on(1, func() { fill(t.memory, 1) })
	r.besideOthers(func() {
		for _, at := range []stage{awaited, begun} {
			for _, size := range []int{8, size} {
				buf, op := r.mapped(size), t.at(0)
				op.Context = abandoned
				if at == begun {
					r.whileStill(0, func() { r.read(buf, op) })
					r.whileStill(1, func() { r.collect(r.within(r.moment())) })
				}
				r.whileStopped(func() {
					if at != begun {
						r.read(buf, op)
					}
					if r.giveUpAccess(fabric.OpRead) == nil {
						r.holds(buf, 1)
					}
					mark(buf)
				})
				r.on(0, func() {
					next := r.mapped(large)
					r.get(next, t.at(0))
					r.holds(next, 1)
					r.untouched(buf)
				})
			}
		}
	})
}

func abandonWrites(r *rank) {
	const piece = 4 * kib
	size := r.beyondMedium()
	t := r.expose(size+8, fabric.RegionConfig{Access: readWrite})
	r.besideOthers(func() {
		for _, length := range []int{8, large, size} {
			buf, op := pattern(abandoned, length), t.at(0)
			op.Context = abandoned
			var err error
			r.whileStopped(func() {
				r.write(buf, op)
				err = r.giveUpAccess(fabric.OpWrite)
				clear(buf)
			})
			r.on(0, func() { r.put(pattern(1, 8), t.flagged(size, fabric.Fence)) })
			succeeded, canceled := share(r, 0, err == nil), share(r, 0, errors.Is(err, fabric.ErrCanceled))
			r.on(1, func() {
				got, markers := t.memory[:length], marked(piece)
				switch {
				case succeeded:
					r.holds(got, abandoned)
				case canceled:
					r.untouched(got)
				}
				for at := 0; at < length; at += piece {
					end := min(at+piece, length)
					if bytes.Equal(got[at:end], buf[at:end]) || bytes.Equal(got[at:end], markers[:end-at]) {
						continue
					}
					for i := at; i < end; i++ {
						if got[i] != buf[i] && got[i] != marker {
							require.Failf(r, "wrong bytes", "byte %d of a write of %d is neither old nor new", i, length)
						}
					}
				}
				r.untouched(t.memory[length:size])
				r.holds(t.memory[size:], 1)
				mark(t.memory)
			})
		}
	})
}

func abandonAtomic(r *rank) {
	t := r.expose(8, fabric.RegionConfig{Access: fabric.RemoteAtomic})
	r.on(1, func() { clear(t.memory) })
	r.besideOthers(func() {
		operand, old, op := []uint64{1}, []uint64{0}, t.atomic(fabric.AtomicAdd, fabric.Uint64)
		op.Context, op.Result = abandoned, make([]byte, 8)
		var err error
		r.whileStopped(func() {
			r.atomic(fabric.Bytes(operand), op)
			err = r.giveUpAccess(fabric.OpAtomic)
			mark(fabric.Bytes(operand))
			mark(op.Result)
		})
		r.on(0, func() {
			next := t.atomic(fabric.AtomicAdd, fabric.Uint64)
			next.Result = fabric.Bytes(old)
			r.atomic(make([]byte, 8), next)
			r.ok(fabric.OpAtomic, 0)
			require.LessOrEqual(r, old[0], uint64(1))
			if !errors.Is(err, fabric.ErrUnconfirmed) {
				require.Equal(r, err == nil, old[0] == 1, "the word is %d after %v", old[0], err)
			}
			r.untouched(op.Result)
		})
	})
}
