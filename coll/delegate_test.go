package coll

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

// A hub stands for a switch that reduces. It sends no message.
type hub struct {
	mu      sync.Mutex
	entered []*hubPort
	ran     map[fabric.CollectiveKind]int
}

type hubPort struct {
	fabric.UnsupportedOffload
	fabric.OffloadConfig
	hub     *hub
	c       fabric.Collective
	entered bool
}

func (*hub) Accepts(kind fabric.CollectiveKind, _, _ int) bool {
	return kind == fabric.CollectiveAllreduce || kind == fabric.CollectiveBarrier
}

func (h *hub) Offload(cfg fabric.OffloadConfig) (fabric.Offload, error) {
	return &hubPort{OffloadConfig: cfg, hub: h}, nil
}

func (p *hubPort) Start(c fabric.Collective) error {
	p.c, p.entered = c, false
	return nil
}

func (p *hubPort) Advance([]fabric.Completion) (_ fabric.Advanced, err error) {
	if p.entered {
		return fabric.OffloadEnded, nil
	}
	h := p.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if p.entered, h.entered = true, append(h.entered, p); len(h.entered) == len(p.Members) {
		sum := append([]byte(nil), p.c.Src...)
		for _, other := range h.entered[:len(h.entered)-1] {
			if p.c.Kind == fabric.CollectiveAllreduce {
				p.c.Combine(sum, sum, other.c.Src)
			}
		}
		for _, each := range h.entered {
			copy(each.c.Dst, sum)
			err = errors.Join(err, each.Channel.Post(fabric.Completion{Op: fabric.OpCollective, Context: each.Context}))
		}
		h.entered = nil
		h.ran[p.c.Kind]++
	}
	return fabric.OffloadWaiting, err
}

func TestAnOffloaderTakesAnyKind(t *testing.T) {
	for _, provider := range providers {
		nodes, h := setup{provider: provider, revision: 2}.open(t, 5), &hub{ran: map[fabric.CollectiveKind]int{}}
		for _, n := range nodes {
			n.config.Offloader = h
		}
		regroup(t, nodes)
		must(t, nodes, func(n *node) error {
			for i := range 3 {
				sum, err := AllreduceValue(n.ctx, n.Group, n.Rank()+i, Sum)
				if err = errors.Join(err, Broadcast(n.ctx, n.Group, make([]int, 3), 0), StartBarrier(n.Group, 0)); err != nil || sum != 10+5*i {
					return errors.Join(err, fmt.Errorf("the sum is %d", sum))
				}
				if events, err := n.await(1); err != nil || events[0].Err != nil {
					return fmt.Errorf("%v: %w", events, err)
				}
			}
			return nil
		})
		require.Equal(t, map[fabric.CollectiveKind]int{fabric.CollectiveTrial: 1, fabric.CollectiveAllreduce: 3, fabric.CollectiveBarrier: 3}, h.ran)
	}
}
