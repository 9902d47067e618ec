package local

import (
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/proc"
)

func (h *Host) obey(o Order) {
	named := map[int]bool{}
	for _, number := range o.Ranks {
		named[number] = true
	}
	switch o.Kind {
	case Start:
		h.started = true
	case Pass:
		h.signalAll(o.Signal)
		h.paused = o.Signal == unix.SIGTSTP || h.paused && o.Signal != unix.SIGCONT
		if o.Signal == unix.SIGTSTP {
			h.Tell(Event{Kind: Paused})
		}
	case End:
		h.pending = nil
		h.end(o.Signal, named)
		h.signalAll(unix.SIGCONT)
	case Ask:
		for _, m := range h.members() {
			if m.hasJoined() && named[m.rank.number] && m.Catches(o.Signal) {
				_ = unix.Kill(m.PID, o.Signal)
			}
		}
	}
}

// signalAll signals the ranks and their children. An unreaped process keeps its
// id, so no stranger can be hit.
func (h *Host) signalAll(s syscall.Signal) {
	if h.keeper != nil {
		_ = unix.Kill(-h.group, s)
	}
	for pid := range h.live {
		if group, _ := unix.Getpgid(pid); group == pid {
			_ = unix.Kill(-pid, s) // it has made a group of its own
		} else if group != h.group || h.keeper == nil {
			_ = unix.Kill(pid, s)
		}
	}
}

// end signals those that signalAll would, but for the spared ranks and the filters.
func (h *Host) end(s syscall.Signal, spared map[int]bool) {
	members := h.members()
	filters, everyone := h.filtersOfRanks(members), s != unix.SIGKILL // which the keeper could not ignore
	var targets []int
	for _, m := range members {
		isRank := h.live[m.PID] != nil
		switch {
		case m.Dead || !isRank && m.Group != h.group && h.live[m.Group] == nil:
		case filters[m.PID] || m.rank != nil && spared[m.rank.number]:
			everyone = false
		default:
			targets = append(targets, m.PID)
			if isRank {
				m.rank.ended = m.rank.ended || !m.Exiting
			} else if m.Catches(s) {
				h.saving = append(h.saving, m.PID)
			}
		}
	}
	if everyone || len(members) == 0 {
		h.signalAll(s) // this way no child that is just being started is missed
		return
	}
	for _, pid := range targets {
		_ = unix.Kill(pid, s)
	}
}

// A member is a process of the job.
type member struct {
	proc.Process
	rank *rank // the live one that it is or descends from, if any
}

func (m member) hasJoined() bool { return m.rank != nil && int(m.rank.joined.Load()) == m.PID }

// members returns the job's processes, each after its parent.
func (h *Host) members() []member {
	children := map[int][]proc.Process{}
	for _, p := range proc.All() {
		children[p.Parent] = append(children[p.Parent], p)
	}
	var members []member
	for _, p := range children[os.Getpid()] {
		// No rank is in our own process group, but the orphan of a stranger may be.
		if h.live[p.PID] != nil || p.PID != h.group && !h.strangers[p.PID] && p.Group != unix.Getpgrp() {
			members = append(members, member{p, h.live[p.PID]})
		}
	}
	for i := 0; i < len(members); i++ {
		for _, p := range children[members[i].PID] {
			members = append(members, member{p, members[i].rank})
		}
		delete(children, members[i].PID) // /proc is not read in one instant, and might show a cycle
	}
	return members
}

// inputs returns the pipes that a process reads, and that the job has made.
func (h *Host) inputs(pid int) []proc.Pipe {
	return slices.DeleteFunc(proc.Inputs(pid), func(p proc.Pipe) bool { return h.inherited[p] })
}

// filtersOfRanks finds the processes that output goes through, such as gzip in "app | gzip"
// or in "exec app > >(gzip)". They end by themselves when they have it all.
func (h *Host) filtersOfRanks(members []member) map[int]bool {
	isProgram := func(m member) bool { return h.live[m.PID] != nil || m.hasJoined() }
	writers := map[proc.Pipe]member{} // for each, the topmost with it as a standard stream
	for _, m := range slices.Backward(members) {
		for _, fd := range []int{1, 2} {
			if pipe, ok := proc.PipeAt(m.PID, fd); ok {
				writers[pipe] = m
			}
		}
	}
	filters := map[int]bool{}
	for _, m := range members {
		filters[m.PID] = !isProgram(m) && (filters[m.Parent] || slices.ContainsFunc(h.inputs(m.PID), func(p proc.Pipe) bool {
			// One that reads from its own child is a script. The writer of an orphan may have exited.
			w, fed := writers[p]
			return fed && w.Parent != m.PID || m.rank == nil
		}))
	}
	return filters
}
