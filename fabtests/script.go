package fabtests

import (
	"context"
	"encoding/json"
	"slices"
	"syscall"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// This file holds what ranks do outside the fabric: taking turns, passing
// values, and starting and ending each other.

// on runs one step of a case on one rank, while the others wait for it.
func (r *rank) on(id int, step func()) {
	if r.id == id {
		step()
	}
	r.meet()
}

// both runs one step on rank 0 and, at the same time, another on all the rest.
func (r *rank) both(first, rest func()) {
	if r.id == 0 {
		first()
	} else {
		rest()
	}
	r.meet()
}

// whileStill is on, but the other ranks make no progress call meanwhile.
func (r *rank) whileStill(id int, step func()) {
	r.still = r.id != id
	r.meet()
	r.on(id, step)
	r.still = false
}

// meet is a barrier among the original ranks that are still there.
func (r *rank) meet() {
	if r.id != 0 {
		tell(r, 0, true)
		hear[bool](r, 0)
		return
	}
	for id := 1; id < r.size; id++ {
		if !r.gone[id] {
			hear[bool](r, id)
		}
	}
	share(r, 0, true)
}

// share returns the value that one rank gave, on every rank.
func share[T any](r *rank, from int, v T) T {
	if r.id != from {
		return hear[T](r, from)
	}
	for id := range r.size {
		if id != from && !r.gone[id] {
			tell(r, id, v)
		}
	}
	return v
}

func tell[T any](r *rank, to int, v T) {
	body, err := json.Marshal(v)
	require.NoError(r, err)
	r.mail(letter{From: r.id, To: to, Body: body})
}

// hear returns the next value from one rank. Under automatic progress it makes
// no call into the provider.
func hear[T any](r *rank, from int) (v T) {
	for {
		if i := slices.IndexFunc(r.held, func(l letter) bool { return l.From == from }); i >= 0 {
			require.NoError(r, json.Unmarshal(r.held[i].Body, &v))
			r.held = slices.Delete(r.held, i, i+1)
			return v
		}
		require.NoError(r, r.ctx.Err(), "waiting for rank %d", from)
		if r.node != nil && r.config.cq.ManualProgress && !r.closed && !r.still {
			r.takeLetterWithProgress()
		} else {
			r.takeLetter(r.ctx)
		}
	}
}

func (r *rank) takeLetter(ctx context.Context) {
	select {
	case l := <-r.inbox:
		r.held = append(r.held, l)
	case <-ctx.Done():
	}
}

func (r *rank) takeLetterWithProgress() {
	ctx, cancel := context.WithCancel(r.ctx)
	taken := make(chan struct{})
	defer func() { cancel(); <-taken }()
	go func() {
		defer close(taken)
		defer cancel()
		r.takeLetter(ctx)
	}()
	r.collectAll(ctx)
}

// collectAll is collect, on the siblings' queues too.
func (r *rank) collectAll(ctx context.Context) {
	if len(r.siblings) == 0 {
		r.collect(ctx)
		return
	}
	for ; ctx.Err() == nil; yield() {
		r.poll()
		for _, n := range r.siblings {
			n.poll()
		}
	}
}

// spawn starts one more rank, which has no endpoint and takes no part in meet.
// It and the calls after it are for rank 0.
func (r *rank) spawn() int {
	id := r.world.add()
	r.world.start(id)
	return id
}

// reap waits for a rank to end.
func (r *rank) reap(id int) {
	r.gone[id] = true
	select {
	case <-r.world.member(id).ended:
	case <-r.ctx.Done():
		require.NoError(r, r.ctx.Err(), "waiting for rank %d to end", id)
	}
}

// kill ends a rank's process with no warning, and waits until it has gone.
func (r *rank) kill(id int) {
	m := r.world.member(id)
	r.world.mu.Lock()
	m.killed = true
	r.world.mu.Unlock()
	r.signal(id, syscall.SIGKILL)
	r.reap(id)
}

// freeze stops a rank's process until it gets SIGCONT.
func (r *rank) freeze(id int) {
	r.signal(id, syscall.SIGSTOP)
	for {
		err := unix.Waitid(unix.P_PID, r.world.member(id).child.process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil)
		if err != unix.EINTR {
			require.NoError(r, err)
			return
		}
	}
}

func (r *rank) signal(id int, s syscall.Signal) {
	require.NoError(r, r.world.member(id).child.process.Signal(s))
}

// awaitDeath is the last step of a rank that will be killed.
func (r *rank) awaitDeath() {
	hear[bool](r, 0)
	require.Fail(r, "this rank should have been killed")
}

// alone runs a body in rank 1 only. Across processes, that keeps whatever else
// the calling program does out of a count of descriptors, memory or CPU time.
func alone(body func(*rank)) func(*rank) {
	return func(r *rank) {
		if r.id == 1 {
			body(r)
		}
	}
}
