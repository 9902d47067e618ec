package pmix

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// A store is a way to keep values with PMIx. Neither ever asks the host of another rank
// for one: if that rank has exited, no answer comes.
type store interface {
	// barrier publishes a batch, and waits until every rank has done so.
	barrier(ctx context.Context, batch pmiwire.Batch) error
	get(ctx context.Context, key string) (value []byte, found bool, err error)
}

func newStore(c *Client) store {
	// PRRTE, the launcher of Open MPI 5, names its jobs NAME@NUMBER. In version 3 it
	// loses the values that a fence collects.
	if strings.Contains(c.server.namespace, "@") {
		return published{c}
	}
	return &collected{Client: c, values: map[string][]byte{}}
}

// collected has a fence bring every rank's values to every host. Each rank has one
// key of PMIx's, whose value is a batch of all that it has put.
type collected struct {
	*Client
	own     pmiwire.Batch
	values  map[string][]byte
	fetched map[int]bool // the ranks whose batches we have, since the last barrier; nil before the first
}

const (
	batchKey    = "weft.values"
	scopeLocal  = 1 // for the ranks of this host
	scopeRemote = 2 // for the others
)

func (s *collected) barrier(ctx context.Context, batch pmiwire.Batch) error {
	s.own = append(s.own, batch...)
	pair := (&packer{encoding: s.server.encoding}).one().text(batchKey).padded(s.own)
	commit := s.request(commandCommit)
	for _, scope := range []int64{scopeLocal, scopeRemote} {
		commit.one().integer(byte8, scope).one().integer(byte8, undescribed).bytes(pair.b)
	}
	if _, err := s.call(ctx, commit); err != nil {
		return err
	}
	_, err := s.call(ctx, s.fence().option("pmix.collect"))
	s.fetched = map[int]bool{}
	return err
}

// get asks for the batch of the rank whose number ends the key, and then for all others.
func (s *collected) get(ctx context.Context, key string) (value []byte, found bool, err error) {
	likely, _ := strconv.ParseUint(key[len(strings.TrimRight(key, "0123456789")):], 10, 31)
	for i := 0; ; i++ {
		if value, found = s.values[key]; found || s.fetched == nil || len(s.fetched) == s.size {
			return value, found, nil
		}
		if rank := (int(likely) + i) % s.size; !s.fetched[rank] {
			if err := s.fetchBatch(ctx, rank); err != nil {
				return nil, false, fmt.Errorf("the values of rank %d: %w", rank, err)
			}
		}
	}
}

func (s *collected) fetchBatch(ctx context.Context, rank int) error {
	v, err := s.fetch(ctx, uint32(rank), batchKey)
	if err != nil {
		return err
	}
	batch, err := v.unpadded()
	if err != nil {
		return err
	}
	s.fetched[rank] = true
	return pmiwire.Batch(batch).AddTo(s.values)
}

// published keeps each value in the launcher's directory, which is in mpirun.
type published struct{ *Client }

// name tells a key from those of other jobs, which may share the directory.
func (s published) name(key string) string { return "weft/" + s.server.namespace + "/" + key }

func (s published) request(what command) *packer {
	return s.Client.request(what).one().integer(unsigned32, int64(os.Geteuid()))
}

func (s published) barrier(ctx context.Context, batch pmiwire.Batch) error {
	values := map[string][]byte{}
	if err := batch.AddTo(values); err != nil {
		return err
	}
	if len(values) > 0 {
		publish := s.request(commandPublish).one().size(len(values)).integer(signed32, int64(len(values)))
		for key, value := range values {
			publish.info(s.name(key)).padded(value)
		}
		if _, err := s.call(ctx, publish); err != nil {
			return err
		}
	}
	_, err := s.call(ctx, s.fence().one().size(0))
	return err
}

func (s published) get(ctx context.Context, key string) (value []byte, found bool, err error) {
	answer, err := s.call(ctx, s.request(commandLookUp).one().size(1).one().text(s.name(key)).one().size(0))
	if errors.Is(err, statusNotFound) {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	value, err = answer.lookedUp(s.name(key))
	return value, err == nil, err
}
