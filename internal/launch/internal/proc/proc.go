// Package proc reads what /proc tells about the processes of this machine.
// Whatever cannot be read, as of a process that has gone, is left out.
package proc

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Process is one as it was when it was read. The zero value is one that has gone.
type Process struct {
	PID, Parent, Group int
	Name               string
	Busy               bool // it runs, or is about to
	Stopped            bool
	Exiting            bool // or has exited, and was not reaped yet
	Dead               bool // all its threads have exited
	caught             uint64
}

// Catches reports whether the process has a handler for a signal.
func (p Process) Catches(s syscall.Signal) bool { return p.caught&(1<<(s-1)) != 0 }

func path(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }

// Read reads one process.
func Read(pid int) Process {
	// The fields of /proc/PID/stat, from the one after the name; and PF_EXITING.
	const state, parent, group, flags, threads, caught, flagExiting = 0, 1, 2, 6, 17, 31, 0x4
	text, _ := os.ReadFile(path(pid, "stat"))
	from, to := bytes.IndexByte(text, '(')+1, bytes.LastIndexByte(text, ')')
	fields := strings.Fields(string(text[to+1:]))
	if len(fields) <= caught || to < from {
		return Process{}
	}
	number := func(field int) uint64 {
		n, _ := strconv.ParseUint(fields[field], 10, 64)
		return n
	}
	return Process{
		PID: pid, Parent: int(number(parent)), Group: int(number(group)), Name: string(text[from:to]),
		Busy: fields[state] == "R" || fields[state] == "D", Exiting: number(flags)&flagExiting != 0,
		Stopped: fields[state] == "T" || fields[state] == "t",
		Dead:    fields[state] == "Z" && number(threads) <= 1, caught: number(caught),
	}
}

// All reads every process.
func All() []Process {
	var all []Process
	for _, pid := range numbered("/proc") {
		if p := Read(pid); p.PID != 0 {
			all = append(all, p)
		}
	}
	return all
}

func numbered(folder string) []int {
	var numbers []int
	entries, _ := os.ReadDir(folder)
	for _, e := range entries {
		if n, err := strconv.Atoi(e.Name()); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// StartedWith reports whether a process was started with this NAME=value.
func StartedWith(pid int, variable string) bool {
	text, _ := os.ReadFile(path(pid, "environ"))
	return bytes.Contains(text, []byte(variable))
}

// A Pipe identifies a pipe, named or not.
type Pipe struct{ Device, Inode uint64 }

// PipeAt returns the pipe that is a process's descriptor, if that is one.
func PipeAt(pid, fd int) (Pipe, bool) {
	var st unix.Stat_t
	err := unix.Stat(path(pid, "fd/"+strconv.Itoa(fd)), &st)
	return Pipe{st.Dev, st.Ino}, err == nil && st.Mode&unix.S_IFMT == unix.S_IFIFO
}

// Write writes to the pipe, if it is still that descriptor of a process, and has room.
func (p Pipe) Write(pid, fd int, data []byte) {
	if now, ok := PipeAt(pid, fd); !ok || now != p {
		return
	}
	if own, err := unix.Open(path(pid, "fd/"+strconv.Itoa(fd)), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
		var st unix.Stat_t
		if unix.Fstat(own, &st) == nil && (Pipe{st.Dev, st.Ino}) == p { // the process may have gone on meanwhile
			_, _ = unix.Write(own, data)
		}
		_ = unix.Close(own)
	}
}

// Inputs returns the pipes that a process has open for reading, and not for writing too.
func Inputs(pid int) []Pipe {
	written := map[Pipe]bool{}
	for _, fd := range numbered(path(pid, "fd")) {
		// The link's permissions are the mode in which the file is open.
		var link unix.Stat_t
		if pipe, ok := PipeAt(pid, fd); ok && unix.Lstat(path(pid, "fd/"+strconv.Itoa(fd)), &link) == nil {
			written[pipe] = written[pipe] || link.Mode&unix.S_IWUSR != 0
		}
	}
	var inputs []Pipe
	for pipe, written := range written {
		if !written {
			inputs = append(inputs, pipe)
		}
	}
	return inputs
}
