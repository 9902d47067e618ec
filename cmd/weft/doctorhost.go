package main

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
)

// hostFacts are what a process knows of its surroundings.
type hostFacts struct {
	Name, Boot string // processes with one boot ID share a kernel
	Build      string
	Provider   string
	Excluded   bool // shared memory is left out by choice

	CPUs        int
	Descriptors uint64
	Backlog     int // net.core.somaxconn

	LockLimit  uint64 // bytes
	LockExempt bool   // it may lock more all the same

	Devices []string // for RDMA
	NoVerbs string   // why they are of no use

	UID         int
	PtraceScope int
	Seccomp     bool
}

func inspectHost(hints fabric.Hints) hostFacts {
	read := func(path string) string {
		text, _ := os.ReadFile(path) // a setting that the kernel lacks restricts nothing
		return strings.TrimSpace(string(text))
	}
	h := hostFacts{
		Boot: read("/proc/sys/kernel/random/boot_id"), Build: thisBuild().String(), CPUs: runtime.NumCPU(), UID: os.Geteuid(),
		Descriptors: softLimit(unix.RLIMIT_NOFILE), LockLimit: softLimit(unix.RLIMIT_MEMLOCK),
		Seccomp: strings.Contains(read("/proc/self/status"), "Seccomp:\t2"),
	}
	h.Name, _ = os.Hostname()
	h.Backlog, _ = strconv.Atoi(read("/proc/sys/net/core/somaxconn"))
	h.PtraceScope, _ = strconv.Atoi(read("/proc/sys/kernel/yama/ptrace_scope"))
	h.LockExempt = h.LockLimit >= ampleLockLimit || mayLock(int(h.LockLimit)+os.Getpagesize())

	info, _ := best(hints) // joining reports a failure
	h.Provider, h.Excluded = info.Provider, info.Provider != "auto" || info.Config.Transports != ""
	devices, _ := filepath.Glob("/sys/class/infiniband/*")
	for _, path := range devices {
		h.Devices = append(h.Devices, filepath.Base(path))
	}
	hints.Provider = "ofi"
	if _, err := best(hints); err == nil { // it serves the card
		return h
	}
	hints.Provider = "verbs"
	var failure *fabric.DiscoveryError
	if _, err := best(hints); errors.As(err, &failure) {
		for _, r := range failure.Rejections {
			if r.Provider == hints.Provider {
				h.NoVerbs = r.Err.Error()
			}
		}
	}
	return h
}

func softLimit(resource int) uint64 {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(resource, &limit) // it fails only for an unknown resource
	return limit.Cur
}

// mayLock asks the kernel. Pages that cannot be touched count against the limit, and take no memory.
func mayLock(size int) bool {
	mapped, err := unix.Mmap(-1, 0, size, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_LOCKED)
	return err == nil && unix.Munmap(mapped) == nil
}
