package comm

import (
	"context"
	"errors"
	"strconv"
	"sync"

	"github.com/weft-fabric/weft/fabric"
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
	cardKey     = "weft-card-"     // before the barrier: it is not of the first release
	joinedKey   = "weft-joined-"   // after the barrier: whoever sees this would see the next
	finishedKey = "weft-finished-" // in Close
)

func keyOf(prefix string, rank int) string { return prefix + strconv.Itoa(rank) }

// fates is what a process knows of the ranks that have gone.
type fates struct {
	mu       sync.Mutex
	goodbyes map[fabric.Peer]bool

	probe    sync.Once
	showsNow bool // the launcher needs no barrier to show a value
}

func (f *fates) noteGoodbye(peer fabric.Peer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.goodbyes == nil {
		f.goodbyes = map[fabric.Peer]bool{}
	}
	f.goodbyes[peer] = true
}

func (f *fates) saidGoodbye(peer fabric.Peer) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.goodbyes[peer]
}

// lookUp reports whether a rank has put a key, and whether the launcher answered.
func (j *job) lookUp(prefix string, rank int) (found, answered bool) {
	ctx, cancel := context.WithTimeout(context.Background(), launcherWait)
	defer cancel()
	_, err := j.launcher.Get(ctx, keyOf(prefix, rank))
	return err == nil, ctx.Err() == nil && !errors.Is(err, pmi.ErrLauncherLost) && !errors.Is(err, pmi.ErrClosed)
}

func (j *job) launcherKeepsWord() bool {
	j.fates.probe.Do(func() { j.fates.showsNow, _ = j.lookUp(joinedKey, j.launcher.Rank()) })
	return j.fates.showsNow
}

// died reports whether a rank that cannot be reached is known not to have closed the
// world. It takes a few exchanges with the launcher.
func (j *job) died(rank int) bool {
	if j.launcher == nil || j.fates.saidGoodbye(j.peers[rank]) {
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
	promised, _ := j.lookUp(cardKey, rank)
	return promised
}

// leaveWord comes before the endpoints are closed.
func (j *job) leaveWord(ctx context.Context) {
	if j.launcher == nil {
		return
	}
	if j.launcherKeepsWord() {
		ctx, cancel := context.WithTimeout(context.Background(), launcherWait)
		defer cancel()
		_ = j.launcher.Put(ctx, keyOf(finishedKey, j.launcher.Rank()), nil) // Finalize reports a launcher that is lost
		return
	}
	if len(j.peers) > maxGoodbyes {
		return
	}
	var strangers []fabric.Peer
	for rank, peer := range j.peers {
		if info, _ := j.ep.PeerInfo(peer); rank != j.launcher.Rank() && info.State < fabric.LinkUp {
			strangers = append(strangers, peer)
		}
	}
	if pings, err := j.ep.ping(strangers, fabric.Delivered); err == nil {
		_, _ = pings.Wait(ctx) // a rank that has gone needs no word
	}
}
