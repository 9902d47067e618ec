package listener

import (
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
)

// maxRefusals bounds the work of one turn.
const maxRefusals = 1024

// refuseAll sends refusal to the dialers that wait at a listening socket, and hangs up.
//
// That takes a descriptor. One kept in reserve would not do: another goroutine may take
// its place, and its number is of no use once the limit is lowered below it. So the work
// is done on a thread with its own copy of the table of descriptors, where the first is free.
func refuseAll(listening int, refusal []byte) error {
	return onDoomedThread(func() error {
		free := 0
		if listening == free {
			free++
		}
		if err := closeInCopy(free); err != nil {
			return err
		}
		var hello [2048]byte
		for range maxRefusals {
			fd, _, err := unix.Accept4(listening, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
			switch err {
			case nil:
				_, _ = sys.Recv(fd, hello[:]) // to close with unread input would reset the connection
				_, _ = sys.Send(fd, refusal)  // it fails if the dialer has gone
				sys.Close(fd)
			case unix.EINTR, unix.ECONNABORTED:
			case unix.EAGAIN:
				return nil
			default:
				return os.NewSyscallError("accept", err)
			}
		}
		return nil
	})
}

// closeInCopy gives this thread its own table of descriptors, without fd. Containers
// may forbid unshare, and kernels before 5.9 lack close_range.
func closeInCopy(fd int) error {
	if unix.CloseRange(uint(fd), uint(fd), unix.CLOSE_RANGE_UNSHARE) == nil {
		return nil
	}
	if err := unix.Unshare(unix.CLONE_FILES); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	sys.Close(fd)
	return nil
}

// onDoomedThread runs f on a thread that ends afterwards.
func onDoomedThread(f func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // and the thread ends with the goroutine
		if unix.Gettid() != unix.Getpid() {
			result <- f()
			return
		}
		// The main thread never ends. While it is held here, the next try gets another.
		defer runtime.UnlockOSThread()
		result <- onDoomedThread(f)
	}()
	return <-result
}
