package progress

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
)

// A Poller is the set of descriptors that a loop serves and sleeps on.
type Poller interface {
	// FD is a descriptor that is readable while any in the set is ready.
	FD() int
	// Watch has Poll call ready while fd has any of the epoll events.
	Watch(fd int, events uint32, ready func(events uint32)) error
	Unwatch(fd int)
	// Poll serves all that are ready, and reports whether there was any.
	Poll() bool
	// Pending reports whether any is ready, and leaves it so.
	Pending() bool
	// Raise makes the set ready. It alone may be called without the loop's lock.
	Raise()
	// SetAlarm makes the set ready at that time, or never if it is 0.
	SetAlarm(when, now time.Duration)
	// Park calls lastLook, unless it fails or ctx has ended. If that returns true,
	// it then sleeps until the set is ready, Interrupt is called, or ctx ends.
	Park(ctx context.Context, lastLook func() (sleep bool)) error
	Interrupt()
	Close()
}

type epoll struct {
	fd, eventFD, timerFD int
	watchers             map[int32]func(uint32)
	events               []unix.EpollEvent
	alarm                time.Duration // when timerFD fires, or 0

	// An event that Go's own poller can see wakes a thread of the runtime, even if nobody
	// sleeps. So that poller watches a second set, which holds fd only while it is wanted.
	outerFD int
	heeded  int // polls with events for which the outer set still has fd

	file     *os.File // of outerFD, from the first sleep on
	raw      syscall.RawConn
	lastLook func() bool        // of the present Park, until it is called
	onRead   func(uintptr) bool // p.read, made once

	ctxDone <-chan struct{} // of the context that interrupts a sleep when it ends
	ctxStop func() bool
}

func newEpoll() (_ Poller, err error) {
	p := &epoll{eventFD: -1, timerFD: -1, outerFD: -1, watchers: map[int32]func(uint32){}}
	p.onRead = p.read
	if p.fd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	if p.outerFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if errno := sys.EpollCtl(p.outerFD, unix.EPOLL_CTL_ADD, p.fd, 0); errno != 0 {
		return nil, os.NewSyscallError("epoll_ctl", errno)
	}
	if p.eventFD, err = newEventFD(); err != nil {
		return nil, err
	}
	if p.timerFD, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK); err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	return p, errors.Join(
		p.Watch(p.eventFD, unix.EPOLLIN, func(uint32) { drain(p.eventFD) }),
		p.Watch(p.timerFD, unix.EPOLLIN, func(uint32) {
			drain(p.timerFD)
			p.alarm = 0
		}),
	)
}

func (p *epoll) FD() int { return p.fd }

func (p *epoll) Close() {
	p.forgetContext()
	if p.file != nil {
		_ = p.file.Close()
	} else {
		sys.Close(p.outerFD)
	}
	sys.Close(p.fd)
	sys.Close(p.eventFD)
	sys.Close(p.timerFD)
}

func (p *epoll) Watch(fd int, events uint32, ready func(uint32)) error {
	how := unix.EPOLL_CTL_ADD
	if p.watchers[int32(fd)] != nil {
		how = unix.EPOLL_CTL_MOD
	}
	if errno := sys.EpollCtl(p.fd, how, fd, events); errno != 0 {
		return os.NewSyscallError("epoll_ctl", errno)
	}
	p.watchers[int32(fd)] = ready
	return nil
}

func (p *epoll) Unwatch(fd int) {
	if p.watchers[int32(fd)] != nil {
		delete(p.watchers, int32(fd))
		_ = sys.EpollCtl(p.fd, unix.EPOLL_CTL_DEL, fd, 0) // fails only if fd is closed, and so gone
	}
}

func (p *epoll) Poll() bool {
	// One call sees them all, so that no timer fires ahead of the event that it awaits.
	if len(p.events) < len(p.watchers) {
		p.events = make([]unix.EpollEvent, 2*len(p.watchers))
	}
	n := sys.EpollPoll(p.fd, p.events)
	for _, e := range p.events[:n] {
		if ready := p.watchers[e.Fd]; ready != nil {
			ready(e.Events)
		}
	}
	if n > 0 && p.heeded > 0 {
		if p.heeded--; p.heeded == 0 {
			p.heed(0)
		}
	}
	return n > 0
}

// heededPolls keeps a caller that often sleeps from changing the outer set each time.
const heededPolls = 8

func (p *epoll) heed(events uint32) {
	_ = sys.EpollCtl(p.outerFD, unix.EPOLL_CTL_MOD, p.fd, events) // it is in the set
}

func (p *epoll) Pending() bool { return sys.Readable(p.fd) }

func (p *epoll) Raise() { raise(p.eventFD) }

func (p *epoll) SetAlarm(when, now time.Duration) {
	if when == p.alarm {
		return
	}
	p.alarm = when
	var spec unix.ItimerSpec
	if when != 0 {
		spec.Value = unix.NsecToTimespec(int64(max(when-now, 1)))
	}
	_ = unix.TimerfdSettime(p.timerFD, 0, &spec, nil) // fails only on a bad descriptor or time
}

// Park sleeps in Go's own poller, so that it holds no thread.
func (p *epoll) Park(ctx context.Context, lastLook func() bool) error {
	if err := p.joinRuntime(); err != nil {
		return err
	}
	if p.heeded == 0 {
		p.heed(unix.EPOLLIN)
	}
	p.heeded = heededPolls
	// The registration outlives the wait, so that reusing a context is free.
	if done := ctx.Done(); done != nil && done != p.ctxDone && ctx.Err() == nil {
		p.forgetContext()
		p.ctxDone, p.ctxStop = done, context.AfterFunc(ctx, p.Interrupt)
	}
	_ = p.file.SetReadDeadline(time.Time{}) // joinRuntime has shown that it works
	if ctx.Err() == nil {
		p.lastLook = lastLook
		_ = p.raw.Read(p.onRead) // an error is an interrupt
	}
	return nil
}

// read is called before the sleep, and again after it. Go's poller forgets earlier
// edges just before the first call, so the last look must happen here.
func (p *epoll) read(uintptr) (ready bool) {
	lastLook := p.lastLook
	p.lastLook = nil
	if lastLook == nil {
		sys.WakeMonitor()
		return true
	}
	return !lastLook()
}

func (p *epoll) joinRuntime() error {
	if p.raw != nil {
		return nil
	}
	if p.file == nil {
		if err := unix.SetNonblock(p.outerFD, true); err != nil {
			return os.NewSyscallError("fcntl", err)
		}
		p.file = os.NewFile(uintptr(p.outerFD), "weft-epoll")
	}
	err := p.file.SetReadDeadline(time.Time{})
	if err == nil {
		p.raw, err = p.file.SyscallConn()
	}
	return err
}

func (p *epoll) Interrupt() { _ = p.file.SetReadDeadline(time.Unix(1, 0)) }

func (p *epoll) forgetContext() {
	if p.ctxStop != nil {
		p.ctxStop()
		p.ctxDone, p.ctxStop = nil, nil
	}
}

func newEventFD() (int, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	return fd, os.NewSyscallError("eventfd", err)
}

// raise makes an eventfd readable. It fails only if it is already.
func raise(fd int) {
	one := [8]byte{1}
	_, _ = sys.Write(fd, one[:])
}

// drain makes an eventfd or a timerfd unreadable. It fails only if it is already.
func drain(fd int) {
	var count [8]byte
	_, _ = sys.Read(fd, count[:])
}
