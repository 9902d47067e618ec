package launch

import (
	"bytes"
	"errors"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/lines"
)

// A standard is one of our standard streams. Other processes share it, and any of
// them may make it non-blocking at any time.
type standard int

func (s standard) Read(p []byte) (int, error) {
	n, err := s.retry(unix.Read, p, unix.POLLIN)
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, err
}

func (s standard) Write(p []byte) (written int, err error) {
	for n := 0; written < len(p) && err == nil; written += n {
		n, err = s.retry(unix.Write, p[written:], unix.POLLOUT)
	}
	return written, err
}

func (s standard) retry(call func(int, []byte) (int, error), p []byte, event int16) (int, error) {
	for {
		n, err := call(int(s), p)
		if errors.Is(err, unix.EAGAIN) {
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(s), Events: event}}, -1) // the next call reports any error
		} else if !errors.Is(err, unix.EINTR) {
			return max(n, 0), err
		}
	}
}

// openOutputs returns one stream twice if both go to one place: a long line takes
// several writes, which the other must not come between.
func openOutputs(failed func(error)) (stdout, stderr *lines.Stream) {
	stdout = lines.New(standard(1), failed)
	a, errA := os.Stdout.Stat()
	b, errB := os.Stderr.Stat()
	if errA == nil && errB == nil && os.SameFile(a, b) {
		return stdout, stdout
	}
	return stdout, lines.New(standard(2), failed)
}

func inputIsTerminal() bool {
	_, err := unix.IoctlGetTermios(0, unix.TCGETS)
	return err == nil
}

// openInput returns the standard input for a rank 0 that is our child. Where it can,
// that is our own, so that no more is taken from it than the rank reads.
func (j *job) openInput() (*os.File, error) {
	if flags, _ := unix.FcntlInt(0, unix.F_GETFL, 0); flags&unix.O_NONBLOCK == 0 && !inputIsTerminal() {
		fd, err := unix.FcntlInt(0, unix.F_DUPFD_CLOEXEC, 0)
		return os.NewFile(uintptr(fd), "input"), err
	}
	r, w, err := os.Pipe()
	if err == nil {
		go j.copyInput(w)
	}
	return r, err
}

// copyInput reads for rank 0, which is not in the terminal's foreground group.
// While we are not either, it waits, in place of stopping the job.
func (j *job) copyInput(to io.WriteCloser) {
	defer func() { _ = to.Close() }()
	terminal := inputIsTerminal()
	buffer := make([]byte, 32<<10)
	for {
		n, err := standard(0).Read(buffer)
		if terminal && errors.Is(err, unix.EIO) {
			if group, gone := unix.IoctlGetInt(0, unix.TIOCGPGRP); gone == nil && group != 0 {
				time.Sleep(100 * time.Millisecond) // no signal tells a running job of "fg"
				continue
			}
		}
		if err != nil {
			return
		}
		if terminal && bytes.IndexByte(buffer[:n], '\n') >= 0 {
			go j.stdout.Answered() // which waits while the output is held up
			go j.stderr.Answered()
		}
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}

// drain copies a stream to its end, and closes both. Its buffer is small, because a job
// has thousands of them, until the stream proves busy.
func drain(to io.WriteCloser, from io.ReadCloser) {
	buffer := make([]byte, 2<<10)
	for {
		n, err := from.Read(buffer)
		if n > 0 {
			_, _ = to.Write(buffer[:n]) // if nobody takes it, the writer must still not wait
		}
		if err != nil {
			_, _ = from.Close(), to.Close()
			return
		}
		if n == len(buffer) && n < 64<<10 {
			buffer = make([]byte, 2*n)
		}
	}
}
