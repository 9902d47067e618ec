package engine

import (
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// This is how a run ends: with no more random actions, all comes to rest and is closed.

// finish lets all the work end, checks what came of it, and closes everything.
func (s *sim) finish() {
	s.calm, s.jitter = true, false
	for _, w := range s.wires {
		w.stalled = 0
	}
	for _, n := range s.nodes {
		if n.single {
			n.endContext() // or it could make no other call
		}
	}
	s.settle()
	s.checkServed()
	s.passive = [simSlots]bool{}
	s.settle()
	s.checkRest()
	s.drain()
	s.checkRest()
	s.checkEnded()
	s.checkRecovery()
	lossy, forsaken := s.lossy, s.forsaken
	for _, n := range s.nodes {
		if n.live() {
			n.beginClose()
		}
	}
	s.settle()
	for _, n := range s.nodes {
		must(n.ended, "node %d: Close waits with nothing to deliver", n.slot)
	}
	for _, n := range s.all {
		must(!n.driven(), "node %d: a goroutine outlives Close", n.slot)
	}
	s.lossy, s.forsaken = lossy, forsaken // the last closes come too late to excuse anything
	s.checkHistory()
}

// drain receives every message that there is, or that waits to be sent.
func (s *sim) drain() {
	for _, o := range s.ops {
		if o.node.live() && o.kind == fabric.OpRecv && !o.ended {
			o.cancel()
		}
	}
	for _, n := range s.nodes {
		for number := 1; number < simChannels && n.live(); number++ {
			n.open(number)
		}
	}
	for more := true; more; {
		s.settle()
		before := len(s.ops)
		for _, n := range s.nodes {
			if n.live() {
				n.receiveAll()
			}
		}
		more = len(s.ops) > before
	}
}

// rest lets the goroutines fall asleep, and reports whether they did anything first.
func (s *sim) rest() bool {
	before := s.events
	for _, n := range s.nodes {
		n.rest()
	}
	return s.events != before
}

// settle runs until nothing more happens. It lets the ticks of a closing link,
// and a dialer's pause and parting, pass, but no timeout: one must never be needed to get out of a deadlock.
func (s *sim) settle() {
	for rounds, idle := 0, 0; idle < 3; rounds++ {
		must(rounds < 100_000, "the endpoints never come to rest")
		if s.now += time.Microsecond; s.round(!s.oneIn(4)) || s.rest() {
			idle = 0
			continue
		}
		idle++
		for _, n := range s.nodes {
			if idle == 2 && n.dormant() && n.mayCall() {
				n.probe("its goroutines")
			}
			if !n.ended && n.ep.loop.NextTimer() != 0 {
				s.now = max(s.now, min(n.ep.loop.NextTimer(), s.now+lastLook))
				n.ep.loop.PollFullyNext()
				n.ep.eachFlow(func(f *flow) {
					if d := f.link.setup.search; d != nil && d.timer.Running() {
						s.now = max(s.now, d.timer.When())
					}
				})
				for c := range n.ep.conns.All() {
					if c.state == connDraining && c.carried == nil && c.drainDeadline <= s.now+partingTime {
						idle = 0
					}
				}
			}
		}
	}
}
