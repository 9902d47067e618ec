package match

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/seeded"
	"github.com/weft-fabric/weft/util/engine/internal/container"
)

func init() { salt = 0x243f6a8885a308d3 } // so that counts of steps repeat

// An element is a receive or, with no mask, a message.
type element struct {
	Pattern
	place Place
}

func fits(receive, message Pattern) bool {
	return receive.Tag|receive.Ignore == message.Tag|receive.Ignore && slices.Contains([]fabric.Peer{fabric.AnyPeer, message.From}, receive.From)
}

// A model is a queue beside two plain lists, which are searched from the front.
type model struct {
	t                  require.TestingT
	random             *rand.Rand
	tags, peers, masks int
	queue              Queue[element, element]
	receives, messages []*element
	matched            []*element // receives that have left the queue, or were never in it
}

func (m *model) message() Pattern {
	return Pattern{Tag: uint64(m.random.IntN(m.tags)), From: fabric.Peer(1 + m.random.IntN(m.peers))}
}

func (m *model) pattern() Pattern {
	p := m.message()
	p.Ignore = uint64(m.random.IntN(m.masks))
	if m.random.IntN(2) == 0 {
		p.From = fabric.AnyPeer
	}
	if m.random.IntN(200) == 0 {
		p.Ignore = ^uint64(0)
	}
	return p
}

func (m *model) post() {
	e := &element{Pattern: m.pattern()}
	e.place = m.queue.Receives.Post(e.Pattern, e)
	m.receives = append(m.receives, e)
}

// reserve stands for a receive that finds its message at once.
func (m *model) reserve() {
	newest := m.queue.Receives.Newest()
	e := &element{m.pattern(), m.queue.Receives.Reserve()}
	require.Greater(m.t, e.place, newest)
	m.matched = append(m.matched, e)
}

// restore undoes the last match, or any.
func (m *model) restore() {
	if n := len(m.matched); n > 0 {
		i := []int{n - 1, m.random.IntN(n)}[m.random.IntN(2)]
		e := m.matched[i]
		m.matched = slices.Delete(m.matched, i, i+1)
		m.queue.Receives.Restore(e.Pattern, e, e.place)
		at, _ := slices.BinarySearchFunc(m.receives, e, func(a, b *element) int { return cmp.Compare(a.place, b.place) })
		m.receives = slices.Insert(m.receives, at, e)
	}
}

func (m *model) store() {
	e := &element{Pattern: m.message()}
	e.place = m.queue.Messages.Store(e.Tag, e.From, e)
	m.messages = append(m.messages, e)
}

// expect checks that got is the element at i of a list, or nil if i is negative.
func (m *model) expect(list []*element, i int, got *element) {
	var want *element
	if i >= 0 {
		want = list[i]
	}
	if want != got {
		require.Failf(m.t, "wrong match", "want %v, got %v", want, got)
	}
}

func (m *model) findReceive(take bool) {
	p := m.message()
	i := slices.IndexFunc(m.receives, func(e *element) bool { return fits(e.Pattern, p) })
	if !take {
		m.expect(m.receives, i, m.queue.Receives.Find(p.Tag, p.From))
		return
	}
	var taken *element
	if m.queue.Receives.InOrder(p.Tag, p.From) {
		taken = m.queue.Receives.Next(p.Tag, p.From)
	}
	if taken != nil {
		m.queue.Receives.DropNext()
	} else {
		taken = m.queue.Receives.Take(p.Tag, p.From)
	}
	m.expect(m.receives, i, taken)
	if i >= 0 {
		m.matched = append(m.matched, taken)
		m.receives = slices.Delete(m.receives, i, i+1)
	}
}

func (m *model) findMessage(take bool) {
	p := m.pattern()
	i := slices.IndexFunc(m.messages, func(e *element) bool { return fits(p, e.Pattern) })
	m.expect(m.messages, i, m.queue.Messages.Find(p))
	if take && i >= 0 {
		m.queue.Messages.Remove(m.messages[i].place)
		m.messages = slices.Delete(m.messages, i, i+1)
	}
}

// remove takes out the oldest, the newest or any element, since each has its own path.
func (m *model) remove(remove func(Place), list *[]*element) {
	if n := len(*list); n > 0 {
		i := []int{0, n - 1, m.random.IntN(n)}[m.random.IntN(3)]
		remove((*list)[i].place)
		*list = slices.Delete(*list, i, i+1)
	}
}

// run takes steps, each of which adds an element with that chance in a hundred.
func (m *model) run(steps, adds int) {
	for range steps {
		switch k := m.random.IntN(100); {
		case m.random.IntN(100) < adds:
			m.post()
			m.store()
		case k >= 97:
			m.reserve()
		case k >= 92:
			m.restore()
		case k < 60:
			m.findReceive(k < 45)
			m.findMessage(k < 45)
		default:
			m.remove(m.queue.Receives.Remove, &m.receives)
			m.remove(m.queue.Messages.Remove, &m.messages)
		}
	}
	m.compare(&m.queue.Receives.log, m.receives)
	m.compare(&m.queue.Messages.log, m.messages)
	require.LessOrEqual(m.t, len(m.queue.Messages.indexes), MaxMasks)
}

func (m *model) compare(l *log[element], list []*element) {
	got := slices.Collect(l.Backward())
	slices.Reverse(got)
	require.True(m.t, slices.Equal(list, got), "the elements differ")
	require.Equal(m.t, len(list), l.Len())
	if half := len(list) / 2; half > 0 {
		require.Len(m.t, slices.Collect(l.BackwardTo(list[half-1].place)), len(list)-half)
		require.GreaterOrEqual(m.t, l.Newest(), list[len(list)-1].place)
	}
	require.LessOrEqual(m.t, cap(l.entries), max(container.Kept, 8*len(list)), "memory is not given back")
	for i := 1; i < len(list); i++ {
		require.True(m.t, list[i-1].place < list[i].place)
	}
}

func TestQueueIsTwoLists(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		m := &model{
			t: t, random: rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)),
			tags:  rapid.SampledFrom([]int{2, 16, 256}).Draw(t, "tags"),
			peers: rapid.IntRange(1, 5).Draw(t, "peers"),
			masks: rapid.SampledFrom([]int{1, 4, 2 * MaxMasks}).Draw(t, "masks"),
		}
		for range rapid.IntRange(1, 12).Draw(t, "phases") {
			m.run(rapid.SampledFrom([]int{5, 40, 400}).Draw(t, "steps"), rapid.SampledFrom([]int{10, 45, 90}).Draw(t, "adds"))
		}
	})
}

func TestLongQueuesShrink(t *testing.T) {
	m := &model{t: t, random: rand.New(rand.NewPCG(1, 1)), tags: 1000, peers: 3, masks: 4}
	for range 2 {
		m.run(3*container.Kept, 90)
		require.Greater(t, len(m.receives), 2*container.Kept)
		for len(m.receives)+len(m.messages) > 0 {
			m.run(500, 5)
			m.run(50, 0)
		}
		for _, x := range append(m.queue.Receives.indexes, m.queue.Messages.indexes...) {
			require.LessOrEqual(t, cap(x.chains)+cap(x.next), 4*container.Kept)
		}
	}
}

// Elements that come and go behind one that stays must not pile up as gaps.
func TestSteadyUseAllocatesNothing(t *testing.T) {
	var q Queue[element, element]
	var e element
	for i := range uint64(100) {
		q.Receives.Post(Pattern{Tag: i}, &e)
		q.Messages.Store(i, 1, &e)
	}
	tag := uint64(100)
	churn := func() {
		for range 1000 {
			tag++
			q.Receives.Post(Pattern{Tag: tag}, &e)
			place := q.Messages.Store(tag, 1, &e)
			if q.Receives.Take(tag, 1) == nil || q.Messages.Find(Pattern{Tag: tag}) == nil {
				t.Fatal("no match")
			}
			q.Messages.Remove(place)
		}
	}
	churn()
	before := q.Receives.Steps() + q.Messages.Steps()
	require.Zero(t, testing.AllocsPerRun(4, churn))
	require.Less(t, q.Receives.Steps()+q.Messages.Steps()-before, 8*2*5*1000)
}

func TestSteps(t *testing.T) {
	const n = 5000
	inOrder := make([]int, n)
	for i := range inOrder {
		inOrder[i] = i
	}
	reversed := slices.Clone(inOrder)
	slices.Reverse(reversed)
	shuffled := rand.New(rand.NewPCG(1, 1)).Perm(n)

	for _, c := range []struct {
		name         string
		order        []int
		masks, steps int // for each match and mask
	}{
		{"in order", inOrder, MaxMasks, 0},
		{"reversed", reversed, 1, 4},
		{"shuffled", shuffled, 1, 4},
		{"shuffled, with masks in turn", shuffled, MaxMasks, 4},
	} {
		t.Run(c.name, func(t *testing.T) {
			var q Queue[element, element]
			all := make([]element, n)
			for i := range all {
				e := &all[i]
				e.Pattern = Pattern{Tag: uint64(i) << 8, Ignore: uint64(i % c.masks)}
				q.Receives.Post(e.Pattern, e)
				e.place = q.Messages.Store(e.Tag|e.Ignore, 1, e)
			}
			for _, i := range c.order {
				e := &all[i]
				require.Same(t, e, q.Receives.Take(e.Tag|e.Ignore, 1))
				require.Same(t, e, q.Messages.Find(e.Pattern))
				q.Messages.Remove(e.place)
			}
			require.LessOrEqual(t, q.Receives.Steps(), n*c.masks*c.steps)
			require.LessOrEqual(t, q.Messages.Steps(), n*c.masks*c.steps)
		})
	}
}

func TestReceivesThatStayCostTheTrafficBehindThemNothing(t *testing.T) {
	const trafficTag = 1 << 40
	for _, staying := range []int{shortQueue + 1, 1000} {
		for _, window := range []int{1, 16, 300} {
			var q Receives[element]
			stay, traffic := make([]element, staying), make([]element, window)
			for i := range stay {
				q.Post(Pattern{Tag: uint64(i)}, &stay[i])
			}
			pass := func(messages int) {
				for range messages / window {
					for i := range traffic {
						q.Post(Pattern{Tag: trafficTag}, &traffic[i])
					}
					for i := range traffic {
						require.Same(t, &traffic[i], q.Take(trafficTag, 1))
					}
				}
			}
			pass(10_000) // until the queue has the room that it needs
			before := q.Steps()
			require.GreaterOrEqual(t, before, staying, "hashing them counts as steps")
			pass(10_000)
			require.Equal(t, before, q.Steps(), "%d stay, with a window of %d", staying, window)
			for i := range stay {
				require.Same(t, &stay[i], q.Take(uint64(i), 1))
			}
		}
	}
}
