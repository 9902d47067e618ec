package fabtests

import (
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// In these cases rank 1 is short of descriptors: it has a process to itself.
func limitCases() []*spec {
	variants := []variant{procs, single}
	// The first release did not promise this.
	return needing(fabric.PausedPeers, []*spec{
		{name: "limits/brief-at-acceptor", guarantee: noDeadlock, variants: variants, body: briefShortage(0),
			checks: "a peer that is out of descriptors for a moment is reached afterwards"},
		{name: "limits/brief-at-dialer", guarantee: noDeadlock, variants: variants, body: briefShortage(1),
			checks: "a sender that is out of descriptors for a moment loses no peer"},
		{name: "limits/lasting-at-acceptor", guarantee: noDeadlock, variants: variants, body: lastingShortage(0),
			checks: "a send to a peer that stays out of descriptors succeeds, or fails with EMFILE; a later one succeeds"},
		{name: "limits/lasting-at-dialer", guarantee: noDeadlock, variants: variants, body: lastingShortage(1),
			checks: "a send by a process that stays out of descriptors succeeds, or fails with EMFILE; a later one succeeds"},
	})
}

// withoutDescriptors runs steps on all ranks, while rank 1 can open no descriptor.
func (r *rank) withoutDescriptors(steps func()) {
	if r.id == 1 {
		var old syscall.Rlimit
		require.NoError(r, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &old))
		require.NoError(r, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: old.Max}))
		defer func() { require.NoError(r, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &old)) }()
	}
	r.meet()
	steps()
	r.meet()
}

func briefShortage(dialer int) func(*rank) {
	return func(r *rank) {
		r.withoutDescriptors(func() {
			r.on(dialer, func() {
				r.send(pattern(1, 8), fabric.SendOp{To: r.other, Tag: 1})
				r.collect(r.within(r.moment()))
			})
		})
		r.on(dialer, func() { r.ok(fabric.OpSend, 0) })
		r.on(1-dialer, func() { r.expect(r.other, 1, 8) })
		require.Zero(r, r.ep.Stats().LinksLost)
	}
}

func lastingShortage(dialer int) func(*rank) {
	return func(r *rank) {
		r.rejoin(func(s *settings) { s.domain.ConnectTimeout = r.limit(200 * time.Millisecond) })
		r.withoutDescriptors(func() {
			r.on(dialer, func() {
				r.send(nil, fabric.SendOp{To: r.other})
				if err := r.take(fabric.OpSend, 0).Err; err != nil { // a medium may need no descriptor for a link
					require.ErrorIs(r, err, syscall.EMFILE)
					r.lossy = true
				}
			})
		})
		r.on(dialer, func() { r.give(r.other, 1, 8) })
		r.on(1-dialer, func() { r.expect(r.other, 1, 8) })
	}
}
