//go:build verbs && cgo

package verbs

import (
	"bytes"
	"log/slog"
	"runtime"
	"runtime/debug"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/util/monitor"
)

const large = 64 << 10 // above the eager limit

func mapped(t testing.TB, size int) []byte {
	buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(buf)) })
	return buf
}

// replace unmaps buf and maps fresh pages there in one step, so that nothing else takes the address.
func replace(t testing.TB, buf []byte) {
	_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&buf[0]), uintptr(len(buf)), // unsafe: the address is the point
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_FIXED)
	require.NoError(t, err)
}

func TestFreshGoBuffers(t *testing.T) {
	a, b := setup{}.pair(t)
	n := rounds(2000)
	for i := range n {
		size := large + i%5*4096
		carry(a, b, pattern(size, i), make([]byte, size))
		if i%64 == 0 {
			debug.FreeOSMemory()
		} else if i%16 == 0 {
			runtime.GC()
		}
	}
	require.Equal(t, n, b.stat("pulls"))
	require.Positive(t, a.stat("cache.invalidations"))
}

func TestMappingReplacedAtOneAddress(t *testing.T) {
	for name, change := range map[string]func(testing.TB, []byte){
		"unmap":    replace,
		"dontneed": func(t testing.TB, buf []byte) { require.NoError(t, unix.Madvise(buf, unix.MADV_DONTNEED)) },
		"kept":     nil,
	} {
		t.Run(name, func(t *testing.T) {
			out, in := mapped(t, 1<<20), mapped(t, 1<<20)
			a, b := setup{}.pair(t)
			carry(a, b, out, in)
			before := a.stat("cache.registrations") + b.stat("cache.registrations")
			n := rounds(1000)
			if change == nil {
				n = 20
			}
			for i := range n {
				size := large
				if i%50 == 0 {
					size = len(out)
				}
				if change != nil {
					change(t, out)
					change(t, in)
				}
				carry(a, b, fill(out[:size], i), in[:size])
			}
			fresh := a.stat("cache.registrations") + b.stat("cache.registrations") - before
			require.Equal(t, n+1, b.stat("pulls"))
			if change != nil {
				require.Equal(t, 2*n, fresh)
			} else {
				require.Zero(t, fresh)
				require.Equal(t, n, a.stat("cache.hits"))
			}
		})
	}
}

func TestEvictionKeepsNeighboursWatched(t *testing.T) {
	const page = 64 << 10
	all, in := mapped(t, 16*page), make([]byte, 8*page)
	a, b := setup{}.pair(t)
	first, second := all[:8*page], all[4*page:12*page]
	low, high := all[14*page:][:page/2], all[14*page+page/2:][:page/2]
	// Entries with different rights are not merged, and the oldest are flushed first.
	require.NoError(t, a.region(first, 0).Close())
	require.NoError(t, a.region(low, 0).Close())
	carry(a, b, fill(second, 1), in)
	carry(a, b, fill(high, 2), in)
	for range 2 {
		require.True(t, a.port.memory.cache.Flush())
	}
	require.Equal(t, 2, a.stat("cache.entries"))

	replace(t, all[5*page:6*page])
	replace(t, all[14*page:15*page])
	carry(a, b, fill(second, 3), in)
	carry(a, b, fill(high, 4), in)
	require.Equal(t, 2, a.stat("cache.invalidations"))
}

func TestUnmappingNeverBlocks(t *testing.T) {
	for _, procs := range []string{"1", "4"} {
		t.Run(procs, func(t *testing.T) {
			needDevice(t)
			isolate(t, func() { churnMappings(t) }, "GOMAXPROCS="+procs)
		})
	}
}

func churnMappings(t *testing.T) {
	a := setup{domain: fabric.DomainConfig{CacheEntries: 16}}.node(t)
	cycle := func(size int) error {
		buf, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return err
		}
		r, err := a.Register(buf, fabric.RegionConfig{})
		if err == nil {
			err = r.Close()
		}
		if err != nil {
			return err
		}
		return unix.Munmap(buf)
	}
	const workers = 8
	results := make(chan error, workers)
	for range workers {
		go func() {
			var err error
			for i := 0; i < rounds(40) && err == nil; i++ {
				err = cycle(large << (i % 7))
			}
			results <- err
		}()
	}
	for left := workers; left > 0; {
		select {
		case err := <-results:
			require.NoError(t, err)
			left--
		default:
			debug.FreeOSMemory()
		}
	}
	require.NoError(t, cycle(rounds(512)<<20))
	require.Zero(t, a.stat("cache.unwatched"))
	a.shut()
}

func TestCacheSettings(t *testing.T) {
	for name, c := range map[string]struct {
		domain  fabric.DomainConfig
		entries int
	}{
		"off":     {fabric.DomainConfig{CacheEntries: -1}, 0},
		"entries": {fabric.DomainConfig{CacheEntries: 2}, 2},
		"bytes":   {fabric.DomainConfig{CacheBytes: 3 * large}, 3},
		"default": {fabric.DomainConfig{}, 5},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := setup{domain: c.domain}.pair(t)
			out := pattern(5*large, 1)
			for i := range 5 {
				carry(a, b, out[i*large:][:large], make([]byte, large))
			}
			require.Equal(t, c.entries, a.stat("cache.entries"))
			runtime.KeepAlive(out)
		})
	}
}

func TestReadOnlyMemory(t *testing.T) {
	buf := fill(mapped(t, large), 1)
	require.NoError(t, unix.Mprotect(buf, unix.PROT_READ))
	a, b := setup{}.pair(t)
	carry(a, b, buf, make([]byte, large))
	require.NoError(t, a.region(buf, 0).Close())
	into := make([]byte, large)
	a.must(a.Write(buf, fabric.RMAOp{Peer: a.peer, Region: b.region(into, fabric.RemoteWrite).Handle()}))
	require.Equal(t, buf, into)
	require.Zero(t, a.stat("declined"))
}

func TestWithoutUserfaultfd(t *testing.T) {
	for _, errno := range []unix.Errno{unix.EPERM, unix.ENOSYS} {
		t.Run(unix.ErrnoName(errno), func(t *testing.T) {
			needDevice(t)
			unprivileged(t, func() {
				require.NoError(t, testenv.DenySyscalls(errno, unix.SYS_USERFAULTFD))
				var log bytes.Buffer
				out := mapped(t, large)
				a, b := introduce(setup{domain: fabric.DomainConfig{Logger: slog.New(slog.NewTextHandler(&log, nil))}}.node(t), setup{}.node(t))
				for i := range rounds(100) {
					replace(t, out)
					carry(a, b, fill(out, i), make([]byte, large))
				}
				require.Zero(t, a.stat("cache.entries"))
				require.Equal(t, rounds(100), a.stat("cache.unwatched"))
				a.shut()
				require.Equal(t, 1, strings.Count(log.String(), "is not cached"), log.String())
				require.Contains(t, log.String(), "userfaultfd")

				_, err := setup{Config: Config{Monitor: monitor.Config{Mode: monitor.RequireUserfaultfd}}}.try(t)
				require.ErrorContains(t, err, "userfaultfd")
			})
		})
	}
}

func limitLockedMemory(t *testing.T, bytes uint64) {
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: bytes, Max: bytes}))
}

func TestLockedMemoryTooLowToOpen(t *testing.T) {
	needDevice(t)
	unprivileged(t, func() {
		leaksNothing(t)
		limitLockedMemory(t, 64<<10)
		_, err := setup{}.try(t)
		require.ErrorIs(t, err, syscall.ENOMEM)
		require.Regexp(t, `register \d{6} bytes.*locked-memory limit.* 65536 bytes.*ulimit -l`, err.Error())
	})
}

func TestLockedMemoryRunsOut(t *testing.T) {
	needDevice(t)
	unprivileged(t, func() {
		limitLockedMemory(t, 11<<20) // Two endpoints need less than 3 MiB.
		a, b := setup{}.pair(t)
		var buffers [64][]byte
		for i := range buffers {
			buffers[i] = make([]byte, 1<<20)
			require.NoError(t, a.region(buffers[i], 0).Close())
		}
		require.Positive(t, a.stat("cache.evictions"))

		var open []fabric.Region
		var err error
		for i := 0; i < 16 && err == nil; i++ {
			var r fabric.Region
			if r, err = a.Register(fill(buffers[i], i), fabric.RegionConfig{Access: fabric.RemoteRead}); err == nil {
				open = append(open, r)
			}
		}
		require.ErrorIs(t, err, syscall.ENOMEM)
		require.Regexp(t, `1048576 bytes.*locked-memory limit.* 11534336 bytes`, err.Error())
		require.GreaterOrEqual(t, len(open), 7)

		// Now no large buffer can be registered, and all is copied.
		for i, r := range open {
			in := make([]byte, 1<<20)
			b.must(b.Read(in, fabric.RMAOp{Peer: b.peer, Region: r.Handle()}))
			require.True(t, bytes.Equal(buffers[i], in))
		}
		require.Equal(t, len(open), b.stat("declined"))

		// With the last page gone, the bounce buffers cannot grow either.
		for size := 512 << 10; size >= 4096; {
			if _, err := a.Register(mapped(t, size), fabric.RegionConfig{Access: fabric.RemoteRead}); err != nil {
				size /= 2
			}
		}
		carry(a, b, pattern(2<<20, 7), make([]byte, 2<<20))
		require.Zero(t, b.stat("pulls"))
		a.shut()
	})
}
