//go:build ofi && cgo

package ofi

import (
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
)

func TestDiscoverySaysWhatEachLacks(t *testing.T) {
	_, err := New(Config{Provider: "absent"}).Probe(fabric.DomainConfig{})
	require.ErrorContains(t, err, "absent: it has no device here, or this libfabric was built without it")
	_, err = New(Config{Provider: "tcp", Device: "absent0"}).Probe(fabric.DomainConfig{})
	require.ErrorIs(t, err, fabric.ErrInvalid)
	require.ErrorContains(t, err, "on lo (127.0.0.1)")
}

// A host with no card does not pay for loading libfabric, and does not get its tcp unasked.
func TestNoCardNoLibrary(t *testing.T) {
	if cards, _ := filepath.Glob("/sys/class/infiniband/*"); len(cards) > 0 {
		t.Skip("this host has a card")
	}
	if !testenv.Alone(t) {
		return
	}
	_, err := Provider().Probe(fabric.DomainConfig{})
	require.Regexp(t, "efa: the kernel shows no such device; cxi: .*; opx: .*; verbs: .*WEFT_OFI_PROVIDER", err)
	require.NotContains(t, procSelf(t, "maps"), "libfabric")
}

func procSelf(t *testing.T, name string) string {
	text, err := os.ReadFile("/proc/self/" + name)
	require.NoError(t, err)
	return string(text)
}

// shm installs handlers that would end the process here, in place of Go's.
func TestSignalHandlersStayGos(t *testing.T) {
	if !testenv.Alone(t) {
		return
	}
	t.Setenv("FI_MR_CACHE_MONITOR", "memhooks")
	before := handlers(t)
	a, _, to := pair(t, Config{Provider: "shm"})
	a.Ping(to, 8, mib)
	require.Equal(t, before, handlers(t))
	require.Equal(t, "memhooks", os.Getenv("FI_MR_CACHE_MONITOR"), "what a child process would see")

	var nothing *int
	require.Panics(t, func() { t.Log(*nothing) })
	caught := make(chan os.Signal, 1)
	signal.Notify(caught, syscall.SIGTERM)
	require.NoError(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
	<-caught
	a.Ping(to, 8)
}
