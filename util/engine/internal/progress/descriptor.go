package progress

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
)

// A Descriptor lets a caller sleep outside the loop. It is a second epoll set around
// the poller's, with an eventfd for completions. Sleepers inside the loop must not
// see that one, or an unread completion would keep them awake.
type Descriptor struct {
	loop        *Loop
	fd, eventFD int
	armed       bool
}

// NewDescriptor returns a descriptor that is not armed.
func (l *Loop) NewDescriptor() (*Descriptor, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	d := &Descriptor{fd: fd}
	if d.eventFD, err = newEventFD(); err == nil {
		err = d.watch(d.eventFD)
	}
	if err == nil {
		err = d.MoveTo(l)
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

func (d *Descriptor) watch(fd int) error {
	if errno := sys.EpollCtl(d.fd, unix.EPOLL_CTL_ADD, fd, unix.EPOLLIN); errno != 0 {
		return os.NewSyscallError("epoll_ctl", errno)
	}
	return nil
}

// MoveTo gives the descriptor to another loop. Both must be locked.
func (d *Descriptor) MoveTo(l *Loop) error {
	if err := d.watch(l.poller.FD()); err != nil {
		return err
	}
	d.leaveLoop()
	d.loop, l.descriptors = l, append(l.descriptors, d)
	return nil
}

func (d *Descriptor) leaveLoop() {
	if l := d.loop; l != nil {
		d.Raise()
		_ = sys.EpollCtl(d.fd, unix.EPOLL_CTL_DEL, l.poller.FD(), 0) // it is in the set
		l.descriptors = slices.DeleteFunc(l.descriptors, func(other *Descriptor) bool { return other == d })
	}
}

// Close frees the descriptor, before its loop is closed.
func (d *Descriptor) Close() {
	d.leaveLoop()
	sys.Close(d.fd)
	sys.Close(d.eventFD)
}

// FD is what the caller sleeps on.
func (d *Descriptor) FD() int { return d.fd }

// Armed reports whether the caller may be asleep. A nil descriptor is not armed.
func (d *Descriptor) Armed() bool { return d != nil && d.armed }

// Arm prepares for one sleep, and returns false if the loop has work already.
func (d *Descriptor) Arm() bool {
	d.Disarm()
	drain(d.eventFD)
	if d.loop.arm() {
		d.armed = true
		d.loop.armed++
	}
	return d.armed
}

// Disarm says that the caller is awake.
func (d *Descriptor) Disarm() {
	if d.armed {
		d.armed = false
		d.loop.armed--
	}
}

// Raise makes the descriptor readable, if it is armed.
func (d *Descriptor) Raise() {
	if d.armed {
		d.Disarm()
		raise(d.eventFD)
	}
}

func (l *Loop) raiseDescriptors() {
	for _, d := range l.descriptors {
		d.Raise()
	}
}

// keepDescriptorsTrue follows a poll, which undoes the arming that they rely on. A
// background goroutine will arm again by itself. Without one, a lone descriptor's
// owner is woken to do so. Several owners would wake each other without end, so for
// them the loop does it.
func (l *Loop) keepDescriptorsTrue() {
	if l.armed != 0 && l.manual && (len(l.descriptors) == 1 || !l.arm()) {
		l.raiseDescriptors()
	}
}
