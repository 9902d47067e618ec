package comm

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/pmi"
)

// Every rank needs every card. In a small job each asks the launcher for all. In a large one
// only rank 0 does, and they pass down a tree over weft's own links. A rank whose parent is lost, or
// is of the first release, asks the launcher instead.
const (
	maxDirect = 32
	fanOut    = 16
)

// exchangeBy gets the cards from the caller's function.
func (j *job) exchangeBy(ctx context.Context, exchange func(context.Context, []byte) ([][]byte, error), own *card) error {
	all, err := exchange(ctx, own.appendTo(nil))
	if err != nil {
		return fmt.Errorf("Startup.Exchange: %w", err)
	} else if len(all) != j.size {
		return invalid("Startup.Exchange returned %d values; want one for each of %d ranks", len(all), j.size)
	}
	j.cards = make([]*card, j.size)
	for rank, value := range all {
		if j.cards[rank], _, err = parseCard(value); err != nil {
			return invalid("the value of rank %d from Startup.Exchange: %v", rank, err)
		}
	}
	if j.cards[j.rank].name != own.name {
		return invalid("Startup.Exchange did not return this process's own value as that of rank %d", j.rank)
	}
	return j.insertNames()
}

// exchangeThroughLauncher gets them from the launcher.
func (j *job) exchangeThroughLauncher(ctx context.Context, own *card) error {
	name, err := own.name.MarshalBinary()
	if err == nil {
		err = j.launcher.Put(ctx, keyOf(nameKey, j.rank), name)
	}
	if err == nil {
		err = j.launcher.Put(ctx, keyOf(cardKey, j.rank), own.appendTo(nil))
	}
	if err == nil {
		err = j.launcher.Barrier(ctx)
	}
	if err != nil {
		return err
	}
	// A launcher may refuse this. If the trouble is worse, the next call fails too.
	_ = j.launcher.Put(ctx, keyOf(joinedKey, j.rank), nil)
	if j.size <= maxDirect {
		return j.askForCards(ctx)
	}
	return j.withParcels(func(p parcels) error {
		if j.rank == 0 || j.takeCards(ctx, p) != nil {
			if err := j.askForCards(ctx); err != nil {
				return err
			}
		}
		return j.passCards(ctx, p)
	})
}

func (j *job) askForCards(ctx context.Context) (err error) {
	j.cards = make([]*card, j.size)
	for rank := range j.cards {
		if j.cards[rank], err = j.askForCard(ctx, rank); err != nil {
			return fmt.Errorf("the name of rank %d: %w", rank, err)
		}
	}
	return j.insertNames()
}

func (j *job) askForCard(ctx context.Context, rank int) (*card, error) {
	value, err := j.launcher.Get(ctx, keyOf(cardKey, rank))
	if err == nil {
		c, _, err := parseCard(value)
		return c, err
	} else if !errors.Is(err, pmi.ErrNotFound) {
		return nil, err
	}
	c := &card{revision: firstRevision}
	if value, err = j.launcher.Get(ctx, keyOf(nameKey, rank)); err == nil {
		err = c.name.UnmarshalBinary(value)
	}
	c.host = c.name.Parts().Host
	return c, err
}

// takeCards gets them from the parent.
func (j *job) takeCards(ctx context.Context, p parcels) error {
	parent, err := j.askForCard(ctx, (j.rank-1)/fanOut)
	if err != nil {
		return err
	} else if parent.revision <= firstRevision {
		return fabric.ErrNotSupported
	}
	peer, err := j.addresses.Insert(parent.name)
	if err != nil {
		return err
	}
	all, err := p.receive(ctx, cardsParcel, peer, j.size*maxCardSize)
	j.cards = make([]*card, j.size)
	for rank := 0; rank < j.size && err == nil; rank++ {
		j.cards[rank], all, err = parseCard(all)
	}
	if err != nil {
		return err
	}
	return j.insertNames()
}

// passCards gives them to the children. One that is lost is for later calls to report.
func (j *job) passCards(ctx context.Context, p parcels) error {
	var children []fabric.Peer
	for rank := j.rank*fanOut + 1; rank <= (j.rank+1)*fanOut && rank < j.size; rank++ {
		if j.cards[rank].revision > firstRevision {
			children = append(children, j.peers[rank])
		}
	}
	var all []byte
	for i := 0; i < j.size && children != nil; i++ {
		all = j.cards[i].appendTo(all)
	}
	if p.send(ctx, cardsParcel, all, children...) != nil {
		return ctx.Err()
	}
	return nil
}

func (j *job) insertNames() (err error) {
	names := make([]fabric.Name, j.size)
	for rank, c := range j.cards {
		names[rank] = c.name
	}
	j.peers, err = j.addresses.InsertAll(names)
	return err
}
