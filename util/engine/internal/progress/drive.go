package progress

import (
	"context"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
)

// Drive is a wait that ends with ctx, for a caller that holds no lock. One loop is
// driven until then. Several are only slept on, and Drive returns as soon as any
// has work, so that the caller polls them in turn and no handlers overlap.
func Drive(ctx context.Context, loops []*Loop) error {
	switch len(loops) {
	case 0:
		<-ctx.Done()
		return nil
	case 1:
		l := loops[0]
		l.Lock()
		err := l.Wait(ctx, new(Signal), untilClosed{l}, 0)
		l.Unlock()
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	return sleepOnAll(ctx, loops)
}

func sleepOnAll(ctx context.Context, loops []*Loop) error {
	ended, err := newEventFD()
	if err != nil {
		return err
	}
	defer sys.Close(ended)
	fds := []unix.PollFd{{Fd: int32(ended), Events: unix.POLLIN}}
	for _, l := range loops {
		l.Lock()
		if l.closed {
			l.Unlock()
			return nil
		}
		d, err := l.NewDescriptor()
		armed := err == nil && d.Arm()
		l.Unlock()
		if err != nil {
			return err
		}
		defer func() {
			l.Lock()
			defer l.Unlock()
			d.Close()
		}()
		if !armed {
			return nil
		}
		fds = append(fds, unix.PollFd{Fd: int32(d.FD()), Events: unix.POLLIN})
	}

	raised := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		raise(ended)
		close(raised)
	})
	_, err = unix.Poll(fds, -1)
	if !stop() {
		<-raised // before the descriptor is closed
	}
	if err == unix.EINTR { //nolint:errorlint // a bare errno
		return nil
	}
	return os.NewSyscallError("poll", err)
}
