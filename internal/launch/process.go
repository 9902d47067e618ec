package launch

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// start starts one rank, and the goroutines that serve its descriptors.
func (j *job) start(rank int, path string, command []string, stdout, stderr *sink) error {
	var files []uintptr // the rank's, by number: its three streams, and PMI_FD
	input, err := openInput(rank)
	if err != nil {
		return err
	}
	defer func() { _ = input.Close() }()
	files = append(files, input.Fd())

	for _, to := range []*sink{stdout, stderr} {
		r, w, err := os.Pipe()
		if err != nil {
			return err
		}
		defer func() { _ = w.Close() }()
		files = append(files, w.Fd())
		j.copiers.Go(func() {
			to.copyLines(r)
			_ = r.Close()
		})
	}

	ours, theirs, err := socketPair()
	if err != nil {
		return err
	}
	defer func() { _ = theirs.Close() }()
	j.copiers.Go(func() {
		j.served <- served{rank, j.server.Serve(rank, ours)}
		// To hang up now would make the rank fail, and hide the true cause.
		_, _ = io.Copy(io.Discard, ours)
		_ = ours.Close()
	})

	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PMI_") })
	if os.Getenv("GOMAXPROCS") == "" && j.size > runtime.GOMAXPROCS(0) {
		// The ranks take turns already, and a second thread of each would only be in the way.
		env = slices.DeleteFunc(env, func(v string) bool { return v == "GOMAXPROCS=" }) // Go reads the first
		env = append(env, "GOMAXPROCS=1")
	}
	pid, err := syscall.ForkExec(path, command, &syscall.ProcAttr{
		Env:   append(env, "PMI_FD="+strconv.Itoa(len(files)), "PMI_RANK="+strconv.Itoa(rank), "PMI_SIZE="+strconv.Itoa(j.size)),
		Files: append(files, theirs.Fd()),
		Sys:   &syscall.SysProcAttr{Setpgid: true, Pgid: j.keeper.pid, Pdeathsig: unix.SIGKILL},
	})
	if err == nil {
		j.live[pid] = rank
	}
	return err
}

// openInput returns a rank's standard input, for the caller to close.
func openInput(rank int) (*os.File, error) {
	if rank > 0 {
		return os.Open(os.DevNull)
	}
	if _, err := unix.IoctlGetTermios(0, unix.TCGETS); err != nil {
		fd, err := unix.FcntlInt(0, unix.F_DUPFD_CLOEXEC, 0)
		return os.NewFile(uintptr(fd), "input"), err
	}
	// The ranks are not in the terminal's foreground group, so we read for them.
	// If we are not either, the read fails, in place of stopping the job.
	r, w, err := os.Pipe()
	if err == nil {
		signal.Ignore(unix.SIGTTIN)
		go func() {
			_, _ = io.Copy(w, os.Stdin)
			_ = w.Close()
		}()
	}
	return r, err
}

// killDescendants kills and reaps our children, and then theirs, which we
// inherit, until there is none.
func killDescendants(children <-chan os.Signal) error {
	const limit = 10 * time.Second
	overdue := time.After(limit)
	for {
		pid, err := unix.Wait4(-1, nil, unix.WNOHANG, nil)
		if errors.Is(err, unix.ECHILD) {
			return nil
		} else if pid > 0 {
			continue
		}
		left := ourChildren()
		for _, pid := range left {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		select {
		case <-children:
		case <-overdue:
			return fmt.Errorf("the processes %v still run, %v after SIGKILL", left, limit)
		}
	}
}

func ourChildren() []int {
	var pids []int
	entries, _ := os.ReadDir("/proc") // without it, the process group must do
	for _, e := range entries {
		if pid, err := strconv.Atoi(e.Name()); err == nil && readStat(pid).parent == os.Getpid() {
			pids = append(pids, pid)
		}
	}
	return pids
}

type stat struct {
	parent  int
	exiting bool
}

// readStat reads /proc/PID/stat. It returns the zero value for a process that is gone.
func readStat(pid int) stat {
	const parentField, flagsField, flagExiting = 1, 6, 0x4 // after the name; PF_EXITING
	text, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:]))
	if len(fields) <= flagsField {
		return stat{}
	}
	parent, _ := strconv.Atoi(fields[parentField])
	flags, _ := strconv.ParseUint(fields[flagsField], 10, 64)
	return stat{parent, flags&flagExiting != 0}
}
