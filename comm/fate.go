package comm

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/pmiwire"
	"github.com/weft-fabric/weft/pmi"
)

// A rank that is gone before first contact refuses a link, whether it finished or
// died. So one that finishes leaves word.
//
// It leaves it with the launcher, if that shows a value without another barrier.
// Otherwise it makes a link to every rank, over which its endpoint says goodbye; but
// only in a small job. A rank is taken for dead only if it would have left word.

// maxGoodbyes is the size of the largest job whose ranks say goodbye to all.
const maxGoodbyes = 64

// The keys that a rank puts, each followed by its number.
const (
	nameKey     = "weft-name-"
	cardKey     = "weft-card-"        // before the barrier: it is not of the first release
	joinedKey   = "weft-joined-"      // after the barrier: whoever sees this would see the next
	finishedKey = pmiwire.FinishedKey // in Close
	failingKey  = pmiwire.FailingKey  // before a failure, so that "weft run" waits for its text
)

func keyOf(prefix string, rank int) string { return prefix + strconv.Itoa(rank) }

// fates is what a process knows of the ranks that have gone.
type fates struct {
	mu       sync.Mutex
	goodbyes map[fabric.Peer]bool // from their endpoints
	finished [maxGoodbyes]bool    // from their ranks, which may come before there is a handle for them
	// writtenOff are the ranks that Shrink has left out, so the program knows that they are lost.
	writtenOff map[link]bool

	probe    sync.Once
	showsNow bool // the launcher needs no barrier to show a value
}

type link struct {
	ep   *endpoint
	peer fabric.Peer
}

func (f *fates) writeOff(ep *endpoint, peer fabric.Peer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.writtenOff == nil {
		f.writtenOff = map[link]bool{}
	}
	f.writtenOff[link{ep, peer}] = true
}

func (f *fates) lost() []link {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Collect(maps.Keys(f.writtenOff))
}

// forgetLosses takes the endpoints' reports of those ranks, so that closing them tells only of others.
// One that was left out though it lives, since it closed the communicator, still counts.
func (f *fates) forgetLosses(ctx context.Context) {
	for _, l := range f.lost() {
		if info, _ := l.ep.PeerInfo(l.peer); info.State != fabric.LinkUp {
			_ = l.ep.Flush(ctx, l.peer)
		}
	}
}

func (f *fates) noteGoodbye(peer fabric.Peer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.goodbyes == nil {
		f.goodbyes = map[fabric.Peer]bool{}
	}
	f.goodbyes[peer] = true
}

func (f *fates) noteFinished(rank int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if rank < maxGoodbyes {
		f.finished[rank] = true
	}
}

func (f *fates) saidGoodbye(rank int, peer fabric.Peer) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.goodbyes[peer] || rank < maxGoodbyes && f.finished[rank]
}

// putWithin gives the launcher a value, when there is no caller's context to end the wait.
func (j *job) putWithin(limit time.Duration, key string, value []byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return j.launcher.Put(ctx, key, value)
}

// lookUp reports whether a rank has put a key, and whether the launcher answered.
func (j *job) lookUp(prefix string, rank int) (found, answered bool) {
	ctx, cancel := context.WithTimeout(context.Background(), launcherWait)
	defer cancel()
	_, err := j.launcher.Get(ctx, keyOf(prefix, rank))
	return err == nil, ctx.Err() == nil && !errors.Is(err, pmi.ErrLauncherLost) && !errors.Is(err, pmi.ErrClosed)
}

func (j *job) launcherKeepsWord() bool {
	j.fates.probe.Do(func() {
		if j.launcher != nil {
			j.fates.showsNow, _ = j.lookUp(joinedKey, j.rank)
		}
	})
	return j.fates.showsNow
}

// died reports whether a rank that cannot be reached is known not to have closed the
// world. It takes a few exchanges with the launcher.
func (j *job) died(rank int) bool {
	if j.fates.saidGoodbye(rank, j.peers[rank]) {
		return false
	}
	if j.launcherKeepsWord() {
		if joined, _ := j.lookUp(joinedKey, rank); !joined {
			return false
		}
		finished, answered := j.lookUp(finishedKey, rank)
		return answered && !finished
	}
	info, err := j.ep.PeerInfo(j.peers[rank])
	if len(j.peers) > maxGoodbyes || err != nil || info.State == fabric.LinkUp || errors.Is(info.Err, fabric.ErrPeerClosed) {
		return false
	}
	return j.cards[rank].revision > firstRevision
}

// leaveWord comes before the endpoints are closed.
func (j *job) leaveWord(ctx context.Context) {
	if j.launcherKeepsWord() {
		_ = j.putWithin(launcherWait, keyOf(finishedKey, j.rank), nil) // Finalize reports a launcher that is lost
		return
	}
	if len(j.peers) > maxGoodbyes {
		return
	}
	var strangers []fabric.Peer
	for rank, peer := range j.peers {
		if info, _ := j.ep.PeerInfo(peer); rank != j.rank && info.State < fabric.LinkUp {
			strangers = append(strangers, peer)
		}
	}
	if pings, err := j.ep.tellAll(strangers, goodbye, fabric.Delivered); err == nil {
		_, _ = pings.Wait(ctx) // a rank that has gone needs no word
	}
}
