package pmi

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// A pmi1 is a launcher that serves PMI-1 on a socket that the process has inherited.
type pmi1 struct {
	job              string
	maxKey, maxValue int // the launcher's limits, in characters

	socket  *os.File
	replies *pmiwire.Reader
	broken  error // once the replies are out of step
}

func isSocket(fd int) (inode uint64, ok bool) {
	var st unix.Stat_t
	err := unix.Fstat(fd, &st)
	return st.Ino, err == nil && st.Mode&unix.S_IFMT == unix.S_IFSOCK
}

// claimed holds the inodes of the launcher sockets that have had a client.
var claimed sync.Map

// claim returns a copy of the launcher's socket. The original stays open, so
// that PMI_FD never comes to name some other file of this process.
func claim(fd int) (*os.File, error) {
	inode, ok := isSocket(fd)
	if !ok {
		return nil, fmt.Errorf("PMI_FD=%d is not an open socket: a program between the launcher and this one "+
			"must pass it on, or unset PMI_FD, PMI_RANK and PMI_SIZE", fd)
	}
	if _, taken := claimed.LoadOrStore(inode, true); taken {
		return nil, fmt.Errorf("PMI_FD=%d was used already: a process joins its job once", fd)
	}
	unix.CloseOnExec(fd)
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, fmt.Errorf("PMI_FD=%d: %w", fd, err)
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("PMI_FD=%d: %w", fd, err)
	}
	return os.NewFile(uintptr(dup), "PMI_FD"), nil
}

func connectPMI1(ctx context.Context, fd int) (*pmi1, error) {
	socket, err := claim(fd)
	if err != nil {
		return nil, err
	}
	p := &pmi1{socket: socket, replies: pmiwire.NewReader(socket)}
	if err := p.greet(ctx); err != nil {
		if !errors.Is(err, ErrLauncherLost) {
			_ = p.Abort(ctx, 1) // Slurm takes a closed socket for no failure, and the others would wait
		}
		_ = p.Close()
		return nil, err
	}
	return p, nil
}

func (p *pmi1) greet(ctx context.Context) error {
	m, err := p.call(ctx, "cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")
	if errors.As(err, new(refusal)) || err == nil && m["pmi_version"] != "" && m["pmi_version"] != "1" {
		return fmt.Errorf("%w: it refused PMI version 1, and offers %q", ErrUnsupportedLauncher, m["pmi_version"])
	} else if err != nil {
		return err
	}
	if m, err = p.call(ctx, "cmd=get_maxes", "maxes"); err != nil {
		return err
	}
	p.maxKey, p.maxValue = limit(m["keylen_max"], 32), limit(m["vallen_max"], 256)
	if m, err = p.call(ctx, "cmd=get_my_kvsname", "my_kvsname"); err != nil {
		return err
	}
	if p.job = m["kvsname"]; p.job == "" {
		return fmt.Errorf("%w: it gave the job no name", ErrLauncherLost)
	}
	return nil
}

// limit reads one of the launcher's limits, which count C's final NUL.
func limit(text string, otherwise int) int {
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 {
		n = otherwise
	}
	return n - 1
}

const (
	// keySuffix is for the number of a piece: see [pmiwire.MarkMore].
	keySuffix = len(".65535")
	// replyRoom is for the words of get_result, whose line launchers limit too.
	replyRoom = 64
)

func (p *pmi1) MaxKey() int { return min(p.maxKey, pmiwire.MaxRequest/4) - keySuffix }

func (p *pmi1) Put(ctx context.Context, key string, value []byte) error {
	for i := 0; ; i++ {
		head := "cmd=put " + p.address(key, i) + " value="
		room := (min(p.maxValue, pmiwire.MaxRequest-max(len(head)+1, replyRoom)) - len(pmiwire.MarkMore)) / 2
		if room < 1 {
			return errors.New("the launcher's limits leave no room for a value")
		}
		n, mark := room, pmiwire.MarkMore
		if len(value) <= room {
			n, mark = len(value), pmiwire.MarkLast
		}
		if _, err := p.call(ctx, head+mark+hex.EncodeToString(value[:n]), "put_result"); err != nil || mark == pmiwire.MarkLast {
			return err
		}
		value = value[n:]
	}
}

func (p *pmi1) Get(ctx context.Context, key string) ([]byte, error) {
	value := []byte{}
	for i, more := 0, true; more; i++ {
		m, err := p.call(ctx, "cmd=get "+p.address(key, i), "get_result")
		if errors.As(err, new(refusal)) {
			return nil, ErrNotFound
		} else if err != nil {
			return nil, err
		}
		if value, more, err = appendPiece(value, m["value"]); err != nil {
			return nil, err
		}
	}
	return value, nil
}

// appendPiece decodes one piece. Each but the last must add a byte, so that a
// value has a bounded number of them.
func appendPiece(value []byte, piece string) (_ []byte, more bool, err error) {
	more = strings.HasPrefix(piece, pmiwire.MarkMore) && piece != pmiwire.MarkMore
	if more || strings.HasPrefix(piece, pmiwire.MarkLast) {
		if value, err = hex.AppendDecode(value, []byte(piece[1:])); err == nil && len(value) <= MaxValueSize {
			return value, more, nil
		}
	}
	return nil, false, fmt.Errorf("the launcher returned a value that Put did not write, in %d characters", len(piece))
}

func (p *pmi1) address(key string, piece int) string {
	return "kvsname=" + p.job + " key=" + key + "." + strconv.Itoa(piece)
}

func (p *pmi1) Barrier(ctx context.Context) error {
	_, err := p.call(ctx, "cmd=barrier_in", "barrier_out")
	return err
}

func (p *pmi1) Finalize(ctx context.Context) error {
	_, err := p.call(ctx, "cmd=finalize", "finalize_ack")
	return err
}

func (p *pmi1) Abort(_ context.Context, status int) error {
	return p.send("cmd=abort exitcode=" + strconv.Itoa(status))
}

func (p *pmi1) Close() error {
	// PMI_FD itself stays open, so closing our copy would not show.
	_ = p.control(func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) })
	return p.socket.Close()
}

// A refusal is an answer whose return code is not zero.
type refusal string

func (r refusal) Error() string { return "the launcher refused: " + string(r) }

// call sends one request, and returns the answer, which must be of the kind want.
func (p *pmi1) call(ctx context.Context, request, want string) (pmiwire.Message, error) {
	if p.broken != nil {
		return nil, p.broken
	} else if err := ctx.Err(); err != nil {
		return nil, err
	}
	m, err := p.exchange(ctx, request)
	switch {
	case err != nil:
		p.broken = err
	case m["cmd"] != want:
		p.broken = fmt.Errorf("%w: it answered %.40q in place of %q", ErrLauncherLost, m["cmd"], want)
	case m["rc"] != "" && m["rc"] != "0":
		return m, refusal(fmt.Sprintf("code %.12s %.100s", m["rc"], m["msg"]))
	}
	return m, p.broken
}

func (p *pmi1) exchange(ctx context.Context, request string) (pmiwire.Message, error) {
	if err := p.send(request); err != nil {
		return nil, err
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = p.socket.SetReadDeadline(time.Unix(1, 0))
		close(interrupted)
	})
	m, err := p.replies.Read()
	if !stop() {
		<-interrupted
		_ = p.socket.SetReadDeadline(time.Time{})
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, ctx.Err()
	}
	return m, lost(err)
}

// send writes a request in one piece. It never waits: with one request at a
// time, only a launcher that does not read can let the socket fill.
func (p *pmi1) send(request string) error {
	line := []byte(request + "\n")
	if len(line) > pmiwire.MaxRequest {
		return fmt.Errorf("a request of %d bytes is above the limit of %d", len(line), pmiwire.MaxRequest)
	}
	return lost(p.control(func(fd int) error {
		n, err := unix.SendmsgN(fd, line, nil, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
		if err == nil && n < len(line) {
			return io.ErrShortWrite
		}
		return err
	}))
}

func (p *pmi1) control(f func(fd int) error) error {
	raw, err := p.socket.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

// lost classifies an error of the socket.
func lost(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%w: it closed the connection", ErrLauncherLost)
	}
	return fmt.Errorf("%w: %w", ErrLauncherLost, err)
}
