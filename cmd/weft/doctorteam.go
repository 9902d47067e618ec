package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/weft-fabric/weft/pmi"
)

// A team is the processes of one examination. All make the same calls in the same order.
type team interface {
	Rank() int
	Size() int
	// gather gives rank 0 the values of all. It returns there only when all have called it.
	gather(ctx context.Context, own []byte) ([][]byte, error)
	// broadcast returns the value of rank 0.
	broadcast(ctx context.Context, value []byte) ([]byte, error)
	meet(ctx context.Context) error
}

// gatherValues returns nil except on rank 0.
func gatherValues[T any](ctx context.Context, t team, own T) ([]T, error) { // any: as in package json
	text, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	texts, err := t.gather(ctx, text)
	if err != nil || t.Rank() != 0 {
		return nil, err
	}
	all := make([]T, len(texts))
	for rank := range all {
		if err := json.Unmarshal(texts[rank], &all[rank]); err != nil {
			return nil, fmt.Errorf("from rank %d: %w", rank, err)
		}
	}
	return all, nil
}

func shareValues[T any](ctx context.Context, t team, own T) ([]T, error) { // any: as in package json
	all, err := gatherValues(ctx, t, own)
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(all)
	if err == nil {
		text, err = t.broadcast(ctx, text)
	}
	if err == nil {
		err = json.Unmarshal(text, &all)
	}
	if err == nil && len(all) != t.Size() {
		err = fmt.Errorf("rank 0 gave %d values for %d ranks", len(all), t.Size())
	}
	return all, err
}

type launcherTeam struct {
	*pmi.Client
	patience time.Duration
	step     int
}

func (t *launcherTeam) key(rank int) string { return fmt.Sprintf("weft-doctor-%d-%d", t.step, rank) }

func (t *launcherTeam) meet(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, t.patience)
	defer cancel()
	if err := t.Barrier(ctx); err != nil {
		return fmt.Errorf("waiting for the other ranks: %w", err)
	}
	return nil
}

func (t *launcherTeam) gather(ctx context.Context, own []byte) (all [][]byte, err error) {
	t.step++
	if err = t.Put(ctx, t.key(t.Rank()), own); err == nil {
		err = t.meet(ctx)
	}
	for rank := 0; err == nil && t.Rank() == 0 && rank < t.Size(); rank++ {
		var value []byte
		value, err = t.Get(ctx, t.key(rank))
		all = append(all, value)
	}
	return all, err
}

func (t *launcherTeam) broadcast(ctx context.Context, value []byte) (_ []byte, err error) {
	t.step++
	if t.Rank() == 0 {
		err = t.Put(ctx, t.key(0), value)
	}
	if err == nil {
		err = t.meet(ctx)
	}
	if err != nil {
		return nil, err
	}
	return t.Get(ctx, t.key(0))
}
