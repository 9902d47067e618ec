package pmi

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// A batchLauncher takes a rank's values at the barrier, all at once. PMIx and the rendezvous do.
type batchLauncher interface {
	Barrier(ctx context.Context, batch pmiwire.Batch) error
	Get(ctx context.Context, key string) (value []byte, found bool, err error)
	Finalize(ctx context.Context) error
	Abort(ctx context.Context, status int) error
	Close() error
}

// A batcher turns a batchLauncher into a launcher. No value shows before a barrier, even to the
// rank that put it.
type batcher struct {
	batchLauncher
	batch    pmiwire.Batch
	stored   int            // bytes in earlier batches
	barriers int            // that have ended
	putAfter map[string]int // for each key of this rank's, how many barriers had ended
}

func newBatcher(l batchLauncher) *batcher {
	return &batcher{batchLauncher: l, putAfter: map[string]int{}}
}

// MaxKey is that of the PMI-1 launchers, so that a program that runs here runs there.
func (b *batcher) MaxKey() int { return 57 }

func (b *batcher) Put(_ context.Context, key string, value []byte) error {
	if _, taken := b.putAfter[key]; taken {
		return errors.New("duplicate key: each is put once")
	}
	batch := b.batch.Append(key, value)
	if b.stored+len(batch) > pmiwire.MaxBatch {
		return fmt.Errorf("this rank's keys and values would be above the limit of %d bytes", pmiwire.MaxBatch)
	}
	b.batch, b.putAfter[key] = batch, b.barriers
	return nil
}

func (b *batcher) Barrier(ctx context.Context) error {
	batch := b.batch
	b.batch, b.stored = nil, b.stored+len(batch)
	err := b.batchLauncher.Barrier(ctx, batch)
	if err == nil {
		b.barriers++
	}
	return err
}

func (b *batcher) Get(ctx context.Context, key string) ([]byte, error) {
	if after, ours := b.putAfter[key]; ours && after == b.barriers {
		return nil, ErrNotFound // and nobody else may have put it
	}
	value, found, err := b.batchLauncher.Get(ctx, key)
	if err != nil {
		return nil, err
	} else if !found {
		return nil, ErrNotFound
	}
	return append([]byte{}, value...), nil // the launcher may keep its own
}
