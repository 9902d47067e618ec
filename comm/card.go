package comm

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"math/big"
	"math/bits"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
)

// A card is what a rank tells the others when it joins. One of the first release has only a name.
type card struct {
	name       fabric.Name
	revision   int // of the collectives' protocol
	wishes     wishes
	host       [8]byte // or zero if it is unknown
	processors big.Int // a bit for each that it may run on
}

// firstRevision is that of a rank of the first release, which has no card and no desk.
const firstRevision = 1

// wishes are the settings that ranks must know of each other.
type wishes uint8

const (
	wantsProfile wishes = 1 << iota
	allowsHostOrder
	wantsMulticast
)

func (j *job) ownCard(cfg *Config) *card {
	c := &card{name: j.ep.Name(), revision: coll.NewestRevision, host: j.ep.Name().Parts().Host}
	if c.host == [8]byte{} { // as in a well-known name
		host, _ := os.Hostname() // without one, all such ranks pass for one host, which costs only speed
		sum := sha256.Sum256([]byte(host))
		copy(c.host[:], sum[:])
	}
	if cfg.Profile != "" {
		c.wishes |= wantsProfile
	}
	if cfg.HostOrder {
		c.wishes |= allowsHostOrder
	}
	if cfg.Multicast {
		c.wishes |= wantsMulticast
	}
	var set unix.CPUSet
	if unix.SchedGetaffinity(0, &set) == nil { // or else it is taken to have one to itself
		for i, left := 0, set.Count(); left > 0; i++ {
			if set.IsSet(i) {
				c.processors.SetBit(&c.processors, i, 1)
				left--
			}
		}
	}
	return c
}

// A card as bytes is the revision (1), the wishes (1), the host (8), the lengths of the
// processors and of the name (2 each), and those two.
const (
	cardHeader  = 14
	maxCardSize = cardHeader + 2*(1<<16)
)

func (c *card) appendTo(b []byte) []byte {
	processors := c.processors.Bytes()
	name, _ := c.name.MarshalBinary() // only the zero name has none, which no parser takes
	b = append(append(b, byte(c.revision), byte(c.wishes)), c.host[:]...)
	b = binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(b, uint16(len(processors))), uint16(len(name)))
	return append(append(b, processors...), name...)
}

var errShortCard = errors.New("the card is cut short")

// parseCard returns the first card in b, and what follows it.
func parseCard(b []byte) (_ *card, rest []byte, _ error) {
	if len(b) < cardHeader {
		return nil, nil, errShortCard
	}
	name := cardHeader + int(binary.LittleEndian.Uint16(b[10:]))
	end := name + int(binary.LittleEndian.Uint16(b[12:]))
	if len(b) < end {
		return nil, nil, errShortCard
	}
	c := &card{revision: int(b[0]), wishes: wishes(b[1]), host: [8]byte(b[2:])}
	c.processors.SetBytes(b[cardHeader:name])
	return c, b[end:], c.name.UnmarshalBinary(b[name:end])
}

// terms are what the ranks conclude from the cards. All find the same.
type terms struct {
	revision, crowding int   // see coll.Config
	hosts              []int // by rank
	hostOrder          bool  // all allow it
	multicast          bool  // all want it
	profiled           bool  // some rank is
}

func termsOf(cards []*card) terms {
	type host struct {
		number, ranks int
		processors    big.Int
	}
	hosts := map[[8]byte]*host{}
	t := terms{revision: coll.NewestRevision, crowding: 1, hostOrder: true, multicast: true}
	for _, c := range cards {
		t.revision = min(t.revision, c.revision)
		t.profiled = t.profiled || c.wishes&wantsProfile != 0
		t.hostOrder = t.hostOrder && c.wishes&allowsHostOrder != 0
		t.multicast = t.multicast && c.wishes&wantsMulticast != 0
		h := hosts[c.host]
		if h == nil {
			h = &host{number: len(hosts)}
			hosts[c.host] = h
		}
		t.hosts = append(t.hosts, h.number)
		if c.processors.Sign() > 0 {
			h.ranks++
			h.processors.Or(&h.processors, &c.processors)
		}
	}
	for _, h := range hosts {
		processors := 0
		for _, word := range h.processors.Bits() {
			processors += bits.OnesCount(uint(word))
		}
		if t.revision > firstRevision && processors > 0 {
			t.crowding = max(t.crowding, (h.ranks+processors/2)/processors)
		}
	}
	return t
}
