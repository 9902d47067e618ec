package shm

// prefetch asks for the cache lines of b, and does not wait for them.
//
//go:noescape
func prefetch(b []byte)

// prefetchToWrite also takes them from the other processors' caches.
//
//go:noescape
func prefetchToWrite(b []byte)
