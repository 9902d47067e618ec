package comm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/big"
	"math/bits"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/coll"
	"github.com/weft-fabric/weft/fabric"
)

// A card is what a rank tells the others when it joins. One of the first release has only a name.
type card struct {
	name       fabric.Name
	revision   int     // of the collectives' protocol
	processors big.Int // a bit for each that it may run on
}

func ownCard(name fabric.Name) *card {
	c := &card{name: name, revision: coll.NewestRevision}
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

// A card as bytes is the revision (1), the length of the processors (2), those, and the name.
const cardHeader = 3

func (c *card) appendTo(name []byte) []byte {
	processors := c.processors.Bytes()
	b := binary.LittleEndian.AppendUint16([]byte{byte(c.revision)}, uint16(len(processors)))
	return append(append(b, processors...), name...)
}

func parseCard(b []byte) (*card, error) {
	if len(b) < cardHeader || len(b) < cardHeader+int(binary.LittleEndian.Uint16(b[1:])) {
		return nil, errors.New("the card is cut short")
	}
	c, end := &card{revision: int(b[0])}, cardHeader+int(binary.LittleEndian.Uint16(b[1:]))
	c.processors.SetBytes(b[cardHeader:end])
	return c, c.name.UnmarshalBinary(b[end:])
}

// exchangeCards returns those of all ranks.
func (j *job) exchangeCards(ctx context.Context) ([]*card, error) {
	own, rank := ownCard(j.ep.Name()), j.launcher.Rank()
	name, err := own.name.MarshalBinary()
	if err == nil {
		err = j.launcher.Put(ctx, keyOf(nameKey, rank), name)
	}
	if err == nil {
		err = j.launcher.Put(ctx, keyOf(cardKey, rank), own.appendTo(name))
	}
	if err == nil {
		err = j.launcher.Barrier(ctx)
	}
	if err != nil {
		return nil, err
	}
	// A launcher may refuse this. If the trouble is worse, the next call fails too.
	_ = j.launcher.Put(ctx, keyOf(joinedKey, rank), nil)
	cards := make([]*card, j.launcher.Size())
	for rank := range cards {
		if cards[rank], err = j.cardOf(ctx, rank); err != nil {
			return nil, fmt.Errorf("the name of rank %d: %w", rank, err)
		}
	}
	return cards, nil
}

func (j *job) cardOf(ctx context.Context, rank int) (*card, error) {
	if value, err := j.launcher.Get(ctx, keyOf(cardKey, rank)); err == nil {
		return parseCard(value)
	}
	c := &card{revision: 1}
	value, err := j.launcher.Get(ctx, keyOf(nameKey, rank))
	if err != nil {
		return nil, err
	}
	return c, c.name.UnmarshalBinary(value)
}

// terms returns the Revision and the Crowding for the job's groups. All ranks find the same.
func terms(cards []*card) (revision, crowding int) {
	type host struct {
		ranks      int
		processors big.Int
	}
	hosts := map[[8]byte]*host{}
	revision, crowding = coll.NewestRevision, 1
	for _, c := range cards {
		revision = min(revision, c.revision)
		if name := c.name.Parts(); name.WellKnown == "" && c.processors.Sign() > 0 { // a well-known name does not tell its host
			if hosts[name.Host] == nil {
				hosts[name.Host] = new(host)
			}
			h := hosts[name.Host]
			h.ranks++
			h.processors.Or(&h.processors, &c.processors)
		}
	}
	if revision < 2 {
		return revision, 1
	}
	for _, h := range hosts {
		processors := 0
		for _, word := range h.processors.Bits() {
			processors += bits.OnesCount(uint(word))
		}
		crowding = max(crowding, (h.ranks+processors/2)/processors)
	}
	return revision, crowding
}
