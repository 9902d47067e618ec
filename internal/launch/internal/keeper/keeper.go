// Package keeper does for a launcher what it cannot do itself: clean up after
// SIGKILL, and show that it is alive while it is stopped.
package keeper

import (
	"crypto/rand"
	"encoding/gob"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/proc"
)

// verb is the only argument of a keeper process.
const verb = "internal-job-keeper"

// A Keeper is a process that leads a process group. When the process that started
// it is gone, it kills that group, and ends the processes that bear its mark.
type Keeper struct {
	PID int // and the group's id
	// Mark is a variable for the environment. It finds those that leave the group.
	Mark string

	lifeline *os.File
	duties   *gob.Encoder // on it: one cleanUp, and then standIns
}

type cleanUp struct{ Mark, Folder string }

type standIn struct {
	FD   int
	Pipe proc.Pipe
	Ping []byte
}

// Start starts a keeper, which also removes folder, unless that is "".
// The program must call [Serve] first.
func Start(folder string) (*Keeper, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	k := &Keeper{Mark: "_WEFT_JOB_" + rand.Text() + "=1", lifeline: os.NewFile(uintptr(fds[0]), "keeper")}
	k.PID, err = syscall.ForkExec(self, []string{self, verb}, &syscall.ProcAttr{
		Env: os.Environ(), Files: []uintptr{uintptr(fds[1])}, Sys: &syscall.SysProcAttr{Setpgid: true},
	})
	_ = unix.Close(fds[1])
	if err == nil {
		k.duties = gob.NewEncoder(k.lifeline)
		err = k.duties.Encode(cleanUp{k.Mark, folder})
	}
	if err == nil {
		_, err = k.lifeline.Read(make([]byte, 1)) // from then on it ignores what its group is sent
	}
	if err != nil {
		_ = k.lifeline.Close()
		return nil, err
	}
	return k, nil
}

// StandIn has the keeper write ping to a pipe twice a second while this process is
// stopped, for as long as the pipe is open here. It is safe for many goroutines.
func (k *Keeper) StandIn(pipe *os.File, ping []byte) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			id, _ := proc.PipeAt(os.Getpid(), int(fd))
			_ = k.duties.Encode(standIn{int(fd), id, ping}) // the job can do without
		})
	}
}

// Dismiss kills the keeper and its group, and reaps the keeper. Nobody else may have done that.
func (k *Keeper) Dismiss() {
	_ = unix.Kill(-k.PID, unix.SIGKILL)
	_, _ = unix.Wait4(k.PID, nil, 0, nil)
	_ = k.lifeline.Close()
}

// Serve returns at once, unless [Start] started this process.
func Serve() {
	if len(os.Args) != 2 || os.Args[1] != verb {
		return
	}
	// A shell makes a command the leader of a pipeline's group. Only Start gives a socket.
	if _, err := unix.Getsockname(0); err != nil || unix.Getpgrp() != os.Getpid() {
		return
	}
	signal.Ignore(unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU)
	_, _ = os.Stdin.Write([]byte{0})
	duties := gob.NewDecoder(os.Stdin)
	if c := new(cleanUp); duties.Decode(c) == nil {
		standIns := make(chan standIn)
		go pingFor(os.Getppid(), standIns)
		for s := new(standIn); duties.Decode(s) == nil; s = new(standIn) {
			standIns <- *s
		}
		_ = os.RemoveAll(c.Folder)
		endAll(c.Mark)
	}
	_ = unix.Kill(-os.Getpid(), unix.SIGKILL)
	os.Exit(1)
}

func pingFor(parent int, more <-chan standIn) {
	all := []standIn{<-more}
	for beat := time.Tick(500 * time.Millisecond); ; {
		select {
		case s := <-more:
			all = append(all, s)
		case <-beat:
			if proc.Read(parent).Stopped {
				for _, s := range all {
					s.Pipe.Write(parent, s.FD, s.Ping)
				}
			}
		}
	}
}

// endAll gives those outside the group a moment, since some have a job of their own to end.
func endAll(mark string) {
	const moment, limit = 2 * time.Second, 10 * time.Second
	warned := map[int]bool{}
	for start, found := time.Now(), true; found && time.Since(start) < limit; time.Sleep(20 * time.Millisecond) {
		found = false
		for _, p := range proc.All() {
			ours := p.Group == os.Getpid()
			if p.PID == os.Getpid() || p.Dead || !ours && !proc.StartedWith(p.PID, mark) {
				continue
			}
			found = true
			if ours || time.Since(start) > moment {
				_ = unix.Kill(p.PID, unix.SIGKILL)
			} else if !warned[p.PID] {
				warned[p.PID] = true
				_ = unix.Kill(p.PID, unix.SIGTERM)
				_ = unix.Kill(p.PID, unix.SIGCONT)
			}
		}
	}
}
