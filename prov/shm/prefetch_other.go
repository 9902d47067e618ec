//go:build !amd64

package shm

// Without an instruction for it, these leave the work to the processor's own prefetcher.

func prefetch([]byte)        {}
func prefetchToWrite([]byte) {}
