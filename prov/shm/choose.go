package shm

import (
	"math/bits"
	"time"
)

// Which way is quicker for a large message depends on more than its size. The
// pipeline wins when the cores share a cache and the sender has nothing else to
// do; one copy wins when they are far apart, or the sender is busy. So each
// receiver times both, for each class of size, and takes the better.

const (
	byPull = iota
	byRing

	sizeClasses = 5   // from pullSize up, each four times the last
	firstTrial  = 8   // spells until the slower way is tried again, since its first times were cold
	trialEvery  = 128 // and between two trials, once that number has doubled up to this
	trialLength = 2   // the first spell after a change has cold caches

	// A pull takes the lines of the sender's buffer from its cache. The sender pays for that
	// when it fills the buffer again, where the receiver cannot time it.
	pullWeight = 1.5

	// While the processes compute, the ring moves one lap in each of the scheduler's
	// time slices. A pull needs nothing of the sender, and goes on for the whole slice.
	maxLaps = 16
)

// wayFor returns the way for a message of n bytes that could go either way. Processes that
// take turns on a processor have no pipeline.
func (l *link) wayFor(n int) int {
	if n > maxLaps*l.geometry.data || l.port.host.Crowded() {
		return byPull
	}
	return l.chooser.start(n, l.port.now)
}

// A chooser times spells: from a large message's start, when there was none,
// until all that have started have arrived.
type chooser struct {
	classes     [sizeClasses]sizeClass
	class       *sizeClass
	way         int
	total, left int // bytes
	began       time.Duration
}

type sizeClass struct {
	spells int
	cost   [2][trialLength]float32 // by way: the latest times for a byte
}

// costOf ignores a single slow spell, which may be the scheduler's doing.
func (c *sizeClass) costOf(way int) float32 { return min(c.cost[way][0], c.cost[way][1]) }

// start returns the way for a message of n bytes.
func (c *chooser) start(n int, now func() time.Duration) int {
	if c.left == 0 {
		c.class = &c.classes[min(bits.Len(uint(n/pullSize/2))/2, sizeClasses-1)]
		c.way, c.total, c.began = c.class.next(), 0, now()
	}
	c.total += n
	c.left += n
	return c.way
}

// next starts with each way in turn, since one that was never timed costs 0.
func (c *sizeClass) next() int {
	way := byPull
	if c.costOf(byRing) < pullWeight*c.costOf(byPull) {
		way = byRing
	}
	c.spells++
	every := min(max(1<<bits.Len(uint(c.spells)), firstTrial), trialEvery)
	if c.spells%every >= every-trialLength {
		return byRing + byPull - way
	}
	return way
}

// arrived counts bytes that came one way. The ring's count is rough, since it
// includes headers and leaves out lone small records.
func (c *chooser) arrived(way, n int, now func() time.Duration) {
	if c.left == 0 || way != c.way {
		return
	}
	if c.left -= n; c.left <= c.total/64 {
		cost := &c.class.cost[way]
		c.left, cost[0], cost[1] = 0, cost[1], float32(now()-c.began)/float32(c.total)
	}
}
