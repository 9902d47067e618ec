package launch

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode"

	"golang.org/x/sys/unix"
)

// The scripts that start an agent. The login shell may be csh or fish, and only has to
// pass them to sh in single quotes. So they are one line, without ', \ or !. They hold
// nothing of the user's. Each greets us before it reads, and so reads only what is its own.
const (
	shellGreeting = "weft-shell "
	greetScript   = `if [ -t 0 ]; then echo "weft needs a connection without a terminal: do not use ssh -t"; exit 1; fi; ` +
		`echo; echo weft-"shell" "$(uname -sm)"; `
	sharedScript = greetScript + `IFS= read -r w && exec "$w" ` + agentVerb
	// copyScript takes the first folder in which a program may run. SIZE is that of weft.
	copyScript = `d=; clean() { [ -z "$d" ] || rm -rf "$d"; }; trap clean EXIT; trap "exit 1" HUP INT TERM PIPE; ` +
		`for t in "${TMPDIR:-/tmp}" /tmp /var/tmp "$HOME"; do ` +
		`d=$(mktemp -d "$t/` + folderPrefix + `XXXXXXXX") && touch "$d/weft" && chmod 700 "$d/weft" && [ -x "$d/weft" ] && break; clean; d=; done; ` +
		`if [ -z "$d" ]; then echo "no folder to run a copy of weft from: set TMPDIR there, or use --shared" >&2; exit 1; fi; ` +
		greetScript + `head -c SIZE >"$d/weft" && [ $(wc -c <"$d/weft") -eq SIZE ] && "$d/weft" ` + agentVerb
)

// hangUpTime is how long a login gets to end by itself, and then again after SIGTERM.
const hangUpTime = 2 * time.Second

// A login is a running ssh, or whatever else leads to an agent.
type login struct {
	cmd     *exec.Cmd
	in, out *os.File
	errs    *os.File
	reader  *bufio.Reader // of out
	exited  chan struct{} // it is not reaped before close, so that its group keeps its id
	silent  chan struct{} // errs has ended
	chatter tail          // all that it printed and that was not for us
}

// rshCommand takes a program's name as it is, and anything else as shell text.
func rshCommand(rsh, host, script string) *exec.Cmd {
	text := "exec /bin/sh -c '" + script + "'"
	if _, err := exec.LookPath(rsh); err == nil {
		return exec.Command(rsh, host, text)
	}
	return exec.Command("/bin/sh", "-c", rsh+` "$@"`, "--rsh", host, text)
}

func startLogin(cmd *exec.Cmd) (*login, error) {
	var r, w [3]*os.File
	var err error
	for i := 0; i < len(r) && err == nil; i++ {
		r[i], w[i], err = os.Pipe()
	}
	if err == nil {
		// In a session of its own, it gets no Ctrl-C, and cannot stop at a prompt that nobody sees.
		cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = r[0], w[1], w[2], &syscall.SysProcAttr{Setsid: true}
		err = cmd.Start()
	}
	closeAll(r[0], w[1], w[2])
	if err != nil {
		closeAll(w[0], r[1], r[2])
		return nil, err
	}
	l := &login{cmd: cmd, in: w[0], out: r[1], errs: r[2], reader: bufio.NewReader(r[1]), exited: make(chan struct{}), silent: make(chan struct{})}
	go func() {
		defer close(l.silent)
		_, _ = io.Copy(&l.chatter, l.errs)
	}()
	go func() {
		defer close(l.exited)
		for errors.Is(unix.Waitid(unix.P_PID, cmd.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		}
	}()
	return l, nil
}

func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close() // which takes nil too
	}
}

// await returns the rest of the line that begins with a greeting. Login scripts may print anything before it.
func (l *login) await(greeting string) (string, error) {
	for {
		line, err := l.reader.ReadSlice('\n')
		if rest, ok := bytes.CutPrefix(line, []byte(greeting)); ok && err == nil {
			return string(bytes.TrimSpace(rest)), nil
		}
		_, _ = l.chatter.Write(line)
		if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
			return "", errors.New("the connection was closed")
		}
	}
}

// sendSelf answers copyScript. It calls progress now and then.
func (l *login) sendSelf(platform string, progress func()) error {
	var name unix.Utsname
	_ = unix.Uname(&name) // it cannot fail
	if ours := "Linux " + unix.ByteSliceToString(name.Machine[:]); platform != ours {
		return fmt.Errorf("it is %.40q, and this machine is %q: put builds for it at the same paths there, and use --shared", platform, ours)
	}
	return sendFile(progressWriter{l.in, progress}, ownProgram)
}

// ownProgram stays the program that we run, even if a new build takes its name.
const ownProgram = "/proc/self/exe"

func copyScriptForSelf() (string, error) {
	st, err := os.Stat(ownProgram)
	if err != nil {
		return "", err
	}
	return strings.ReplaceAll(copyScript, "SIZE", strconv.FormatInt(st.Size(), 10)), nil
}

type progressWriter struct {
	to       io.Writer
	progress func()
}

func (w progressWriter) Write(p []byte) (int, error) {
	n, err := w.to.Write(p)
	w.progress()
	if err != nil {
		err = errors.New("the connection was closed while weft was copied")
	}
	return n, err
}

// interruptWith makes reads and writes fail once ctx has ended.
func (l *login) interruptWith(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _, _ = l.in.SetDeadline(time.Now()), l.out.SetDeadline(time.Now()) })
}

// close ends the login and all its processes, and returns how it ended if that was by itself.
// An agent that it leads to sees the end of its input, and cleans up.
func (l *login) close(patience time.Duration) (ending string) {
	_ = l.in.Close()
	_ = l.out.SetDeadline(time.Time{})
	over := make(chan struct{})
	go func() {
		defer close(over)
		_, _ = io.Copy(io.Discard, l.out) // until no process has it open
		<-l.exited
	}()
	ends := func(done <-chan struct{}, within time.Duration) bool {
		select {
		case <-done:
			return true
		case <-time.After(within):
			return false
		}
	}
	byItself, group := ends(over, patience), -l.cmd.Process.Pid
	if !byItself {
		_, _ = unix.Kill(group, unix.SIGTERM), unix.Kill(group, unix.SIGCONT)
		ends(over, hangUpTime)
	}
	_ = unix.Kill(group, unix.SIGKILL)
	ends(l.silent, hangUpTime/10) // the master of ssh's shared connections may keep it open
	closeAll(l.out, l.errs)
	if err := l.cmd.Wait(); err != nil && byItself {
		return err.Error()
	}
	return ""
}

// A tail keeps the end of a text.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(p []byte) (int, error) {
	const keep = 2 << 10
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, p...)
	t.text = t.text[max(len(t.text)-keep, 0):]
	return len(p), nil
}

// indented returns each line after a line end and a margin, without what a terminal would act on.
func (t *tail) indented() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	var out strings.Builder
	for line := range strings.Lines(string(t.text)) {
		if words := strings.FieldsFunc(line, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }); len(words) > 0 {
			out.WriteString("\n  " + strings.Join(words, " "))
		}
	}
	return out.String()
}
