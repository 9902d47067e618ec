package shm

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
)

// Containers of one host have network namespaces of their own, and so cannot reach each
// other's abstract sockets. With a folder in common, a port listens at a file in it too.

const (
	// inFolder starts the address of such a socket, in an ephemeral name.
	inFolder = "/"
	// A file that has just been made may not lead to its socket yet.
	sweepAge = time.Minute
)

// A folder is DomainConfig.SharedDir, open.
type folder struct {
	dir    *os.File
	path   string // by its descriptor, since a socket's path has only 107 bytes
	prefix string // of this boot's files; other hosts may have the folder too
}

func openFolder(path string) (*folder, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	sum := sha256.Sum256(boot)
	f := &folder{dir, fmt.Sprintf("/proc/self/fd/%d/", dir.Fd()), fmt.Sprintf("weft-%x-", sum[:4])}
	f.sweep()
	return f, nil
}

// socket hashes the id, which comes from a peer's name and must not lead out of the folder.
func (f *folder) socket(id string) *unix.SockaddrUnix {
	sum := sha256.Sum256([]byte(id))
	return &unix.SockaddrUnix{Name: fmt.Sprintf("%s%s%x", f.path, f.prefix, sum[:10])}
}

// sweep removes the files of processes that have died.
func (f *folder) sweep() {
	entries, _ := os.ReadDir(f.path) // what it cannot list, it cannot tidy
	for _, e := range entries {
		if !strings.HasPrefix(e.Name(), f.prefix) || e.Type() != os.ModeSocket {
			continue
		}
		if info, err := e.Info(); err == nil && time.Since(info.ModTime()) > sweepAge {
			removeIfDead(&unix.SockaddrUnix{Name: f.path + e.Name()})
		}
	}
}

// removeIfDead asks with a socket of the wrong type, which a listener never hears of.
func removeIfDead(at *unix.SockaddrUnix) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer sys.Close(fd)
	if errors.Is(unix.Connect(fd, at), unix.ECONNREFUSED) {
		_ = unix.Unlink(at.Name) // another process may have been quicker
	}
}

// listenInFolder reports whether the port now listens in the folder, under this id.
func (p *port) listenInFolder(id string) bool {
	if p.folder == nil {
		return false
	}
	at := p.folder.socket(id)
	removeIfDead(at)
	err := p.listenAt(at)
	if err == nil {
		p.files = append(p.files, at.Name)
		// Containers may run as different users. The folder's own rights say who gets this far.
		err = os.NewSyscallError("chmod", unix.Chmod(at.Name, 0o666))
	}
	if err != nil {
		p.host.Log.Warn("cannot listen in the shared folder; other containers will use a slower transport",
			"folder", p.host.Domain.SharedDir, "error", err)
	}
	return err == nil
}

func (p *port) leaveFolder() {
	for _, file := range p.files {
		_ = unix.Unlink(file) // the folder may have been emptied
	}
	p.files = nil // a successor may take the names
}
