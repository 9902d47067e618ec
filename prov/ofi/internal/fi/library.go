//go:build ofi && cgo

package fi

/*
#cgo CFLAGS: -D_GNU_SOURCE
#cgo LDFLAGS: -ldl
#include "shim.h"
*/
import "C"

import (
	"fmt"
	"path/filepath"
	"sync"
	"syscall"
	"unsafe" // to free C's strings
)

const (
	oldest = 1<<16 | 17
	newest = 1<<16 | 18 // whose structures are those of the oldest, and with which EFA uses its device's RDMA
)

// settings are put in C's environment, which Go's os package and its child processes do not see.
var settings = []struct {
	name, value string
	forced      bool
}{
	// libfabric's cache of registrations patches the C library's memory functions, and still
	// misses what Go's runtime does. It would also keep a closed registration's key alive.
	{"FI_MR_CACHE_MONITOR", "disabled", true},
	{"FI_MR_CACHE_MAX_COUNT", "0", true},
	{"FI_EFA_MR_CACHE_ENABLE", "0", true},
	// With shared memory, some of EFA's reads need the peer's process, and it has no descriptor.
	{"FI_EFA_ENABLE_SHM_TRANSFER", "0", true},
	// cxi's quicker kind of registration is known by an index, so an old key would reach the next in its place.
	{"FI_CXI_OPTIMIZED_MRS", "0", true},
	// tcp would call a send complete while it lies in a buffer of this process.
	{"FI_TCP_STAGING_SBUF_SIZE", "0", true},
	// Without a shared receive queue, ofi_rxm posts to a connection that it has freed, if that
	// closes as a message comes. With one, it would set 64 MiB aside for each endpoint.
	{"FI_OFI_RXM_USE_SRX", "1", false},
	{"FI_OFI_RXM_MSG_RX_SIZE", "256", false},
	// Two libraries that libfabric is linked with install signal handlers as they are loaded.
	{"IPATH_NO_BACKTRACE", "1", false},
	{"HFI_NO_BACKTRACE", "1", false},
}

func setDefault(name, value string, forced bool) {
	n, v, overwrite := C.CString(name), C.CString(value), C.int(0)
	defer C.free(unsafe.Pointer(n))
	defer C.free(unsafe.Pointer(v))
	if forced {
		overwrite = 1
	}
	C.setenv(n, v, overwrite)
}

var load = sync.OnceValue(func() error {
	var why *C.char
	keepingSignals(func() {
		for _, s := range settings {
			setDefault(s.name, s.value, s.forced)
		}
		if software, _ := filepath.Glob("/sys/class/infiniband/*/parent"); len(software) > 0 {
			setDefault("FI_UNIVERSE_SIZE", "64", false) // or ofi_rxm wants a longer queue than Soft-RoCE has
		}
		why = C.weft_ofi_load()
	})
	if why != nil {
		defer C.free(unsafe.Pointer(why))
		return fmt.Errorf("cannot load libfabric (%s): install it, or add its folder to LD_LIBRARY_PATH", C.GoString(why))
	}
	if C.weft_ofi_version() < oldest {
		return fmt.Errorf("libfabric is of version %s; want 1.17 or later", Version())
	}
	return nil
})

// Version is that of the library, once [Survey] has succeeded.
func Version() string {
	v := C.weft_ofi_version()
	return fmt.Sprintf("%d.%d", v>>16, v&0xffff)
}

var signals sync.Mutex

// keepingSignals undoes what a call into libfabric does to signal handlers.
func keepingSignals(call func()) {
	signals.Lock()
	defer signals.Unlock()
	C.weft_ofi_note_signals()
	call()
	C.weft_ofi_restore_signals()
}

// An Errno is one of libfabric's codes. Those below 256 are the system's.
type Errno int

// ErrAgain says that the provider cannot take a request now.
const ErrAgain Errno = C.FI_EAGAIN

func (e Errno) Error() string { return C.GoString(C.weft_ofi_strerror(C.int(e))) }

// Is matches the system's error of the same number.
func (e Errno) Is(target error) bool { return target == syscall.Errno(e) }

func check(call string, result C.int) error {
	if result < 0 {
		return fmt.Errorf("%s: %w", call, Errno(-result))
	}
	return nil
}
