package credit

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/weft-fabric/weft/internal/seeded"
)

// A charge is what one message spends.
type charge struct {
	kind Kind
	cost int
}

type payment struct {
	credit      Amounts
	full        bool
	piggybacked bool // and so says nothing of full
}

// A flow is a sender and a receiver, and what is on its way between them.
type flow struct {
	sender   Sender
	receiver Receiver
	messages []charge
	payments []payment
	stored   []charge
	down     bool
}

func (f *flow) Pay(credit Amounts, full bool) {
	f.payments = append(f.payments, payment{credit: credit, full: full})
}

// send reports whether a message could leave, by the rule of docs/protocol.md.
func (f *flow) send(size, largestEager int) bool {
	c := charge{Bytes, Cost(size)}
	if size > largestEager || f.sender.PeerFull && !f.sender.Has(Bytes, c.cost) {
		c = charge{Slots, 1}
	}
	if !f.sender.Has(c.kind, c.cost) {
		return false
	}
	f.sender.Spend(c.kind, c.cost)
	f.messages = append(f.messages, c)
	return true
}

func (f *flow) arrive(t *rapid.T, awaited bool) {
	c := f.messages[0]
	f.messages = f.messages[1:]
	require.True(t, f.receiver.Affords(c.kind, c.cost), "an honest sender is refused")
	switch {
	case !awaited:
		f.receiver.Keep(c.kind, c.cost)
		f.stored = append(f.stored, c)
	case c.kind == Bytes:
		due := f.receiver.DueAfter(c.cost)
		f.receiver.Owe(c.cost)
		if due {
			f.receiver.Repay()
		}
	default:
		f.receiver.RefundSlot()
	}
}

func (f *flow) earn(t *rapid.T) {
	for _, p := range f.payments {
		require.True(t, f.sender.Earn(uint64(p.credit[Bytes]), uint64(p.credit[Slots])))
		if !p.piggybacked {
			f.sender.PeerFull = p.full
		}
	}
	f.payments = nil
}

func (f *flow) free(i int) {
	c := f.stored[i]
	f.stored = slices.Delete(f.stored, i, i+1)
	f.receiver.Free(c.kind, c.cost)
}

func sum(charges []charge, k Kind) (n int) {
	for _, c := range charges {
		if c.kind == k {
			n += c.cost
		}
	}
	return n
}

// audit checks that no credit is lost, and that memory stays under the caps.
func audit(t *rapid.T, b *Budget, flows []*flow) {
	for _, k := range []Kind{Bytes, Slots} {
		var stored, withheld, grantsLost int
		for _, f := range flows {
			stored += sum(f.stored, k)
			withheld += f.receiver.Withheld()[k]
			if f.down {
				grantsLost += b.grant[k]
				continue
			}
			all := f.sender.InHand[k] + sum(f.messages, k) + f.receiver.Owed()[k] + f.receiver.Withheld()[k]
			for _, p := range f.payments {
				all += p.credit[k]
			}
			require.Equal(t, b.grant[k], all)
			require.LessOrEqual(t, f.receiver.Withheld()[k], sum(f.stored, k))
		}
		require.Equal(t, stored, b.Stored()[k])
		require.Equal(t, stored, b.Used()[k]+withheld)
		require.LessOrEqual(t, b.Used()[k], b.limit[k]+grantsLost)
		require.LessOrEqual(t, stored, b.limit[k]+len(flows)*b.grant[k])
		require.Equal(t, withheld == 0, b.withholding[k].Empty())
	}
}

func TestFlowsShareABudget(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		grant := Amounts{rapid.IntRange(1024, 10000).Draw(t, "window"), rapid.IntRange(1, 6).Draw(t, "depth")}
		limit := Amounts{rapid.IntRange(1, 20000).Draw(t, "bytes"), rapid.IntRange(1, 10).Draw(t, "announcements")}
		budget, largest := NewBudget(grant, limit), LargestEager(grant[Bytes])
		var flows []*flow
		open := func() {
			f := &flow{sender: NewSender(grant)}
			f.receiver.Init(&budget, f)
			flows = append(flows, f)
		}
		for range 3 {
			open()
		}
		sizes := rapid.SampledFrom([]int{0, 65, largest / 2, largest, largest + 1})
		for range 300 {
			f := rapid.SampledFrom(flows).Draw(t, "flow")
			switch action := rapid.SampledFrom([]string{"send", "arrive", "settle", "settle", "earn", "piggyback", "free", "lose"}).Draw(t, "action"); {
			case action == "free" && len(f.stored) > 0:
				f.free(rapid.IntRange(0, len(f.stored)-1).Draw(t, "message"))
			case f.down:
			case action == "send":
				f.send(sizes.Draw(t, "size"), largest)
			case action == "arrive" && len(f.messages) > 0:
				f.arrive(t, rapid.Bool().Draw(t, "awaited"))
			case action == "earn":
				f.earn(t)
			case action == "piggyback":
				n := f.receiver.Piggyback()
				f.receiver.Paid(n)
				f.payments = append(f.payments, payment{credit: Amounts{Bytes: n}, piggybacked: true})
			case action == "lose" && len(flows) < 5:
				f.down = true
				f.receiver.Abandon()
				open()
			case action == "settle":
				for len(f.messages) > 0 {
					f.arrive(t, false)
				}
				f.earn(t)
				checkWait(t, f, sizes.Draw(t, "size"), largest)
			}
			audit(t, &budget, flows)
		}

		for _, f := range flows {
			for len(f.stored) > 0 {
				f.free(0)
			}
		}
		require.Zero(t, budget.Used())
		for _, f := range flows {
			for !f.down && len(f.messages) > 0 {
				f.arrive(t, true)
			}
			if !f.down {
				f.earn(t)
				require.False(t, f.sender.PeerFull)
				require.True(t, f.send(largest, largest) && f.send(largest+1, largest), "a sender waits for an idle receiver")
			}
		}
	})
}

// checkWait sends with nothing on its way. A sender may then wait only if the
// receiver is past its second cap, and holds all its slots.
func checkWait(t *rapid.T, f *flow, size, largest int) {
	r := &f.receiver
	require.Equal(t, r.Withheld()[Bytes] > 0, f.sender.PeerFull)
	require.False(t, r.Affords(Bytes, f.sender.InHand[Bytes]+1), "more is allowed than the sender has")
	if !f.send(size, largest) {
		require.Equal(t, r.grant[Slots], r.Withheld()[Slots])
		require.GreaterOrEqual(t, r.budget.Used()[Slots], r.budget.limit[Slots])
	}
}

func TestEagerFitsHalfAWindow(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		window := rapid.IntRange(1<<10, 1<<30).Draw(t, "window")
		require.LessOrEqual(t, Cost(LargestEager(window)), window/2)
		require.Greater(t, Cost(LargestEager(window)+1), window/2)
	})
}

// Both sides must count alike, so the costs are part of the protocol.
func TestCosts(t *testing.T) {
	for size, want := range map[int]int{0: 448, 64: 448, 65: 512, 8192: 8576} {
		require.Equal(t, want, Cost(size))
	}
}

func TestEarnRefusesMoreThanWasSpent(t *testing.T) {
	s := NewSender(Amounts{1000, 4})
	s.Spend(Bytes, 500)
	s.Spend(Slots, 1)
	for _, c := range [][2]uint64{{501, 0}, {500, 2}, {math.MaxUint64, 0}, {0, 1 << 63}} {
		require.False(t, s.Earn(c[0], c[1]))
		require.Equal(t, Amounts{500, 3}, s.InHand)
	}
	require.True(t, s.Earn(500, 1))
	require.Equal(t, Amounts{1000, 4}, s.InHand)
}

func TestPeersThatComeAndGoOverdrawTheBudget(t *testing.T) {
	budget := NewBudget(Amounts{1024, 1}, Amounts{1, 1})
	var last *flow
	for range 1 + 1025 { // the first is within the limit
		require.False(t, budget.Overdrawn())
		last = new(flow)
		last.receiver.Init(&budget, last)
		last.receiver.Keep(Slots, 1)
		last.receiver.Abandon()
	}
	require.True(t, budget.Overdrawn())
	last.receiver.Free(Slots, 1)
	require.False(t, budget.Overdrawn())
}

// Room for one message pays the flow that has waited longest, and no other.
func TestRoomGoesToTheOldest(t *testing.T) {
	budget := NewBudget(Amounts{1024, 1}, Amounts{1, 1})
	flows := make([]flow, 10)
	for i := range flows {
		flows[i].receiver.Init(&budget, &flows[i])
		flows[i].receiver.Keep(Slots, 1)
	}
	for i := range flows {
		for j := range flows {
			require.Equal(t, j <= i, len(flows[j].payments) == 1)
		}
		flows[i].receiver.Free(Slots, 1)
	}
}
