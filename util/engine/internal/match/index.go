package match

import (
	"math/bits"
	"math/rand/v2"
	"slices"

	"github.com/weft-fabric/weft/fabric"
)

// A shape is what patterns share if one hash look-up can serve them all: their
// mask, and whether they name a sender.
type shape struct {
	ignore   uint64
	directed bool
}

func (p Pattern) shape() shape { return shape{p.Ignore, p.From != fabric.AnyPeer} }

// pattern is the one of this shape that a message matches.
func (s shape) pattern(tag uint64, from fabric.Peer) Pattern {
	if !s.directed {
		from = fabric.AnyPeer
	}
	return Pattern{tag &^ s.ignore, s.ignore, from}
}

// salt keeps a peer from choosing tags that collide. No result depends on it.
var salt = rand.Uint64()

func (p Pattern) hash() uint32 {
	hi, lo := bits.Mul64((p.Tag&^p.Ignore^salt)+p.Ignore*0xd6e8feb86659fd93, (uint64(p.From)^salt)*2+0x9e3779b97f4a7c15)
	return uint32((hi ^ lo) * 0x9e3779b97f4a7c15 >> 32)
}

// An index chains the first positions of a log by hash, each chain in their order.
// Go's map would take as long as all the rest of a message does. Removing an
// element costs the index nothing: a search drops the gaps that it meets.
type index struct {
	shapes []shape
	chains []chain // a power of two
	next   []link  // by position
}

// A link is a position plus 1, or 0 for none.
type link uint32

type chain struct {
	first, last link
}

func (x *index) reset() { x.chains, x.next = x.chains[:0], x.next[:0] }

// prepare makes room for positions up to end, and returns the first to be added.
func (x *index) prepare(head, end int) int {
	if end > len(x.chains) {
		size := 1 << bits.Len(uint(end))
		x.chains, x.next = slices.Grow(x.chains[:0], size)[:size], x.next[:0]
		clear(x.chains)
	}
	from := len(x.next)
	x.next = slices.Grow(x.next, end-from)[:end]
	return max(from, head)
}

func (x *index) chain(p Pattern) *chain { return &x.chains[int(p.hash())&(len(x.chains)-1)] }

func (x *index) add(p Pattern, position int) {
	c := x.chain(p)
	x.next[position] = 0
	if c.first == 0 {
		c.first = link(position + 1)
	} else {
		x.next[c.last-1] = link(position + 1)
	}
	c.last = link(position + 1)
}

// nextLive returns the link of the first element that follows previous in a chain,
// or that starts it if previous is 0. It drops the gaps on the way.
func (l *log[T]) nextLive(x *index, c *chain, previous link) link {
	to := &c.first
	if previous != 0 {
		to = &x.next[previous-1]
	}
	for l.steps++; *to != 0 && l.entries[*to-1].value == nil; l.steps++ {
		*to = x.next[*to-1]
	}
	if *to == 0 {
		c.last = previous
	}
	return *to
}
