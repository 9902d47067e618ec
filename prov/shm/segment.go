package shm

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe" // to run atomics on words of shared memory

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
)

const (
	pageSize = 4096
	seals    = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
)

// newSegment returns a memory file that nobody can resize.
func newSegment(size int) (int, error) {
	fd, err := unix.MemfdCreate("weft", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, int64(size))); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
		err = os.NewSyscallError("fcntl", err)
	}
	if err != nil {
		sys.Close(fd)
		return -1, err
	}
	return fd, nil
}

// mapSegment maps a file from newSegment. It refuses any other, which a peer
// could shrink or starve to raise SIGBUS here.
func mapSegment(fd, size int) ([]byte, error) {
	var (
		stat unix.Stat_t
		fs   unix.Statfs_t
	)
	sealed, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || sealed&seals != seals || unix.Fstat(fd, &stat) != nil || stat.Size != int64(size) ||
		unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("the peer's segment is not sealed memory of the agreed size")
	}
	mem, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}

// createSegment returns a new segment, and its file to pass on and close.
func createSegment(size int) (mem []byte, fd int, err error) {
	if fd, err = newSegment(size); err != nil {
		return nil, -1, err
	}
	if mem, err = mapSegment(fd, size); err != nil {
		sys.Close(fd)
		return nil, -1, err
	}
	return mem, fd, nil
}

func unmap(mem []byte) {
	if mem != nil {
		_ = unix.Munmap(mem) // it fails only for memory that Mmap did not return
	}
}

func word(mem []byte, offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&mem[offset : offset+8][0]))
}

// announce stores a word before the caller looks at one of the peer's, as both sides do in going to
// sleep. It is a swap since, under the race detector, a later load may pass a Store to mapped memory.
func announce(w *atomic.Uint64, v uint64) { w.Swap(v) }

func slotsIn(mem []byte) []slot {
	return unsafe.Slice((*slot)(unsafe.Pointer(&mem[0])), len(mem)/slotSize)
}

func plainWord(mem []byte, offset int) *uint32 {
	return (*uint32)(unsafe.Pointer(&mem[offset : offset+4][0]))
}

// offersIn returns the offers of the dialer, which is direction 0, or of the acceptor.
func offersIn(mem []byte, direction int) *offerWords {
	return (*offerWords)(unsafe.Pointer(&mem[offersStart+direction*maxOffers*8:][:maxOffers*8][0]))
}
