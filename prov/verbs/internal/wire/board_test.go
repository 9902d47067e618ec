package wire

import (
	"encoding/binary"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// revoke does what the sender's device does.
func (p *Place) revoke(id uint32) (claimed, taken bool) {
	var b [PlaceSize]byte
	PutRevocation(b[:], id)
	p.revoked.Store(binary.NativeEndian.Uint64(b[:]))
	binary.NativeEndian.PutUint32(b[8:], p.claimed.Load())
	binary.NativeEndian.PutUint32(b[12:], p.taken.Load())
	return ParseClaim(b[:], id)
}

func TestBothSidesOfAPlaceAgree(t *testing.T) {
	const offers = 200_000
	var p Place
	var turn atomic.Uint32
	await := func(n uint32) {
		for spins := 1; turn.Load() < n; spins++ {
			if spins%256 == 0 {
				runtime.Gosched()
			}
		}
	}
	took := make([]bool, offers+1)
	go func() {
		for id := uint32(1); id <= offers; id++ {
			await(2*id - 1)
			took[id] = p.Take(id)
			turn.Add(1)
		}
	}()
	wrong := 0
	for id := uint32(1); id <= offers; id++ {
		turn.Add(1)
		for range id % 256 { // to meet the receiver at each of its steps
			turn.Load()
		}
		claimed, taken := p.revoke(id)
		for claimed && !taken {
			claimed, taken = p.revoke(id)
		}
		if await(2 * id); taken != took[id] {
			wrong++
		}
	}
	require.Zero(t, wrong)
}

func TestRevokedOfferStaysRevoked(t *testing.T) {
	const stale, later = 0xff, 0x100
	var p Place
	p.revoke(stale)
	require.True(t, p.Take(later))
	require.False(t, p.Take(stale))

	var word, next [8]byte
	PutRevocation(word[:], stale)
	PutRevocation(next[:], later)
	for i := range word { // A device may write byte by byte.
		word[i] = next[i]
		p.revoked.Store(binary.NativeEndian.Uint64(word[:]))
		require.False(t, p.Take(stale), "after byte %d", i)
	}
	claimed, taken := p.revoke(later)
	require.True(t, claimed && taken, "the stale offer has hidden the later one's claim")
}
