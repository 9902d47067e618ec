package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/weft-fabric/weft/comm/internal/profile"
	"github.com/weft-fabric/weft/internal/cause"
	"github.com/weft-fabric/weft/internal/env"
)

// checkProfileFile finds a wrong name at the start of the job, and not at its end.
func checkProfileFile(name string) error {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return invalid("the file for the profile (%s): %v", env.Profile, err)
	}
	return f.Close()
}

// writeProfile sends this rank's to the first rank that has one, which writes them all. If that
// rank is lost, each prints its own totals.
func (j *job) writeProfile(ctx context.Context) error {
	o := j.observer
	if o == nil || o.profile == nil {
		return nil
	}
	o.mu.Lock()
	all := []profile.Rank{o.profile.Finish()}
	o.mu.Unlock()
	profiles := func(c *card) bool { return c.wishes&wantsProfile != 0 }
	defer j.reporter.closeAwaits(AnyRank)
	return failed("profile", j.withParcels(func(p parcels) error {
		if first := slices.IndexFunc(j.cards, profiles); first != j.rank {
			j.reporter.closeAwaits(first)
			if p.send(ctx, profileParcel, all[0].Encode(), j.peers[first]) != nil {
				return profile.WriteTotals(os.Stderr, all)
			}
			return nil
		}
		for rank := j.rank + 1; rank < j.size; rank++ {
			if !profiles(j.cards[rank]) {
				continue
			}
			j.reporter.closeAwaits(rank)
			r := profile.Rank{}
			data, err := p.receive(ctx, profileParcel, j.peers[rank], profile.MaxSize)
			if err == nil {
				r, err = profile.Decode(data)
			}
			r.Rank = rank
			if err != nil {
				j.say(fmt.Sprintf("the profile lacks rank %d: %v", rank, cause.Of(err)))
			} else {
				all = append(all, r)
			}
		}
		return errors.Join(profile.WriteTotals(os.Stderr, all), writeTimeline(o.file, all))
	}))
}

func writeTimeline(name string, all []profile.Rank) error {
	f, err := os.Create(name)
	if err != nil {
		return err
	}
	return errors.Join(profile.WriteTimeline(f, all), f.Close())
}
