// Package sys makes the system calls of the data path. None of them blocks, so
// they bypass Go's scheduler, and none allocates. Each returns its errno, and
// repeats a call that a signal interrupted.
package sys

import (
	"unsafe" // system calls take addresses

	"golang.org/x/sys/unix"
)

// Close closes fd, unless it is negative. Linux frees a descriptor whatever
// close returns.
func Close(fd int) {
	if fd >= 0 {
		_ = unix.Close(fd)
	}
}

func call(trap uintptr, fd int, p unsafe.Pointer, a, b uintptr) (int, unix.Errno) {
	for {
		n, _, errno := unix.RawSyscall6(trap, uintptr(fd), uintptr(p), a, b, 0, 0)
		if errno == 0 {
			return int(n), 0
		}
		if errno != unix.EINTR {
			return 0, errno
		}
	}
}

func start(b []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b)) }

// Read is read(2).
func Read(fd int, b []byte) (int, unix.Errno) {
	return call(unix.SYS_READ, fd, start(b), uintptr(len(b)), 0)
}

// Write is write(2).
func Write(fd int, b []byte) (int, unix.Errno) {
	return call(unix.SYS_WRITE, fd, start(b), uintptr(len(b)), 0)
}

// Recv is recv(2).
func Recv(fd int, b []byte) (int, unix.Errno) {
	return call(unix.SYS_RECVFROM, fd, start(b), uintptr(len(b)), unix.MSG_DONTWAIT)
}

// Send is send(2), with no SIGPIPE.
func Send(fd int, b []byte) (int, unix.Errno) {
	return call(unix.SYS_SENDTO, fd, start(b), uintptr(len(b)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// A Vector is reusable room for the buffer list of a system call. It keeps no
// reference to the buffers after the call.
type Vector struct {
	iov []unix.Iovec
}

// Add appends a buffer that is not empty.
func (v *Vector) Add(b []byte) { v.iov = append(v.iov, unix.Iovec{Base: &b[0], Len: uint64(len(b))}) }

// Len is the number of buffers.
func (v *Vector) Len() int { return len(v.iov) }

func (v *Vector) reset() {
	clear(v.iov)
	v.iov = v.iov[:0]
}

func (v *Vector) message(trap uintptr, fd int, flags uintptr) (int, unix.Errno) {
	msg := unix.Msghdr{Iov: &v.iov[0], Iovlen: uint64(len(v.iov))}
	n, errno := call(trap, fd, unsafe.Pointer(&msg), flags, 0)
	v.reset()
	return n, errno
}

// Send is sendmsg(2), with no SIGPIPE. It empties the vector.
func (v *Vector) Send(fd int) (int, unix.Errno) {
	return v.message(unix.SYS_SENDMSG, fd, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}

// Recv is recvmsg(2). It empties the vector.
func (v *Vector) Recv(fd int) (int, unix.Errno) {
	return v.message(unix.SYS_RECVMSG, fd, unix.MSG_DONTWAIT)
}

// A Span is a range of another process's memory.
type Span struct {
	Addr, Len uint64
}

// ReadProcess is process_vm_readv(2). It empties the vector.
func (v *Vector) ReadProcess(pid int, from []Span) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_PROCESS_VM_READV, uintptr(pid),
		uintptr(unsafe.Pointer(&v.iov[0])), uintptr(len(v.iov)), uintptr(unsafe.Pointer(&from[0])), uintptr(len(from)), 0)
	v.reset()
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// Address returns where a buffer starts. It must be on the heap or outside Go's
// memory, where it does not move.
func Address(b []byte) uint64 { return uint64(uintptr(start(b))) }

// EpollCtl is epoll_ctl(2), with fd as the event's data.
func EpollCtl(epoll, op, fd int, events uint32) unix.Errno {
	event := unix.EpollEvent{Events: events, Fd: int32(fd)}
	_, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_CTL, uintptr(epoll), uintptr(op), uintptr(fd), uintptr(unsafe.Pointer(&event)), 0, 0)
	return errno
}

// EpollPoll stores the events that are ready now, and returns their number.
func EpollPoll(epoll int, events []unix.EpollEvent) int {
	n, _ := call(unix.SYS_EPOLL_PWAIT, epoll, unsafe.Pointer(&events[0]), uintptr(len(events)), 0)
	return n
}

// Readable reports whether fd is readable now.
func Readable(fd int) bool { return has(fd, unix.POLLIN) }

// HungUp reports whether the other end of a socket is shut or gone.
func HungUp(fd int) bool { return has(fd, unix.POLLRDHUP) }

// has also says yes if it cannot tell.
func has(fd int, event int16) bool {
	poll := unix.PollFd{Fd: int32(fd), Events: event}
	var now unix.Timespec
	for {
		n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&poll)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
		if errno != unix.EINTR {
			return errno != 0 || n > 0
		}
	}
}

// WakeMonitor follows a sleep in Go's poller. The runtime's monitor, which preempts
// goroutines and so lets timers fire, sleeps while the process is idle, and only an
// ordinary system call wakes it. This package's other calls bypass that.
func WakeMonitor() { _, _, _ = unix.Syscall(unix.SYS_GETPPID, 0, 0, 0) }

// Yield offers this thread's processor to another thread.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// RecvWithFile is recvmsg(2) on a Unix socket. It returns the first descriptor
// that came with the bytes, or -1, and closes any others.
func RecvWithFile(socket int, b []byte) (n, file int, errno unix.Errno) {
	var control struct {
		unix.Cmsghdr
		files [2]int32 // what fits in the room for one
	}
	iov := unix.Iovec{Base: &b[0], Len: uint64(len(b))}
	msg := unix.Msghdr{Iov: &iov, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&control)), Controllen: uint64(unsafe.Sizeof(control))}
	n, errno = call(unix.SYS_RECVMSG, socket, unsafe.Pointer(&msg), unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC, 0)
	if errno != 0 || msg.Controllen == 0 || control.Level != unix.SOL_SOCKET || control.Type != unix.SCM_RIGHTS ||
		control.Len < unix.SizeofCmsghdr+4 {
		return n, -1, errno
	}
	if control.Len > unix.SizeofCmsghdr+4 {
		Close(int(control.files[1]))
	}
	return n, int(control.files[0]), 0
}
