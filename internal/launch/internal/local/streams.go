package local

import (
	"errors"
	"io"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A flow tells whether the ranks' output is held up by its reader.
type flow struct {
	away  atomic.Int64 // outputs whose reader is busy with what it got
	reads atomic.Int64
	seen  int64 // reads, at the last call of stalled
}

// stalled reports whether output has been held up since the last call.
func (f *flow) stalled() bool {
	before := f.seen
	f.seen = f.reads.Load()
	return f.seen == before && f.away.Load() > 0
}

// An output is our end of a rank's standard output or error.
type output struct {
	file *os.File
	flow *flow
	away bool
}

func (o *output) Read(p []byte) (int, error) {
	o.back()
	n, err := o.file.Read(p)
	o.away = true
	o.flow.away.Add(1)
	o.flow.reads.Add(1)
	return n, err
}

func (o *output) Close() error {
	o.back()
	return o.file.Close()
}

func (o *output) back() {
	if o.away {
		o.away = false
		o.flow.away.Add(-1)
	}
}

// A pmiSocket is our end of a rank's PMI_FD. It notes which process writes to it.
type pmiSocket struct {
	file *os.File
	rank *rank
}

func (s pmiSocket) Write(p []byte) (int, error) { return s.file.Write(p) }
func (s pmiSocket) Close() error                { return s.file.Close() }

func (s pmiSocket) Read(p []byte) (n int, err error) {
	raw, err := s.file.SyscallConn()
	if err != nil {
		return 0, err
	}
	control, length := make([]byte, unix.CmsgSpace(unix.SizeofUcred)), 0
	if closed := raw.Read(func(fd uintptr) bool {
		n, length, _, _, err = unix.Recvmsg(int(fd), p, control, unix.MSG_CMSG_CLOEXEC)
		return !errors.Is(err, unix.EAGAIN)
	}); closed != nil {
		return 0, closed
	} else if err != nil {
		return 0, err
	} else if n == 0 {
		return 0, io.EOF
	}
	messages, _ := unix.ParseSocketControlMessage(control[:length])
	for _, m := range messages {
		if sender, err := unix.ParseUnixCredentials(&m); err == nil {
			s.rank.joined.Store(sender.Pid)
		}
	}
	return n, nil
}
