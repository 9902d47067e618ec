package card

import "github.com/weft-fabric/weft/util/mrcache"

// A Hold is the registration of a local region: an entry that keeps its buffer in a cache.
type Hold[H any] struct {
	cache *mrcache.Cache[H]
	entry mrcache.Entry[H]
	spare **Hold[H]
}

// NewHold takes over an entry of the cache. Unless spare is nil, it reuses *spare, and Close puts
// the hold there, so that a region for each use allocates nothing. The caller's lock guards *spare.
func NewHold[H any](cache *mrcache.Cache[H], entry mrcache.Entry[H], spare **Hold[H]) *Hold[H] {
	if spare == nil || *spare == nil {
		return &Hold[H]{cache, entry, spare}
	}
	h := *spare
	*spare, h.cache, h.entry = nil, cache, entry
	return h
}

// Key is nil, since no peer reaches a local region.
func (h *Hold[H]) Key() []byte { return nil }

// Close ends the use of the entry.
func (h *Hold[H]) Close() error {
	if h.spare != nil {
		*h.spare = h
	}
	return h.cache.Delete(h.entry)
}
