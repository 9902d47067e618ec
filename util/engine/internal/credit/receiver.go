package credit

import "github.com/weft-fabric/weft/util/engine/internal/container"

// A Budget is what one endpoint may store beyond the grants of its flows.
type Budget struct {
	grant, limit Amounts
	used         Amounts // above the limit only for the messages of links that are down
	stored       Amounts
	withholding  [2]container.List[Receiver]
}

// NewBudget returns a budget whose flows each get the grant.
func NewBudget(grant, limit Amounts) Budget { return Budget{grant: grant, limit: limit} }

// Stored is the cost of all the messages that are kept now.
func (b *Budget) Stored() Amounts { return b.stored }

// Used is the part of that which the budget pays for.
func (b *Budget) Used() Amounts { return b.used }

// Overdrawn reports whether peers that came and went have left so much behind
// that no more can be admitted, each with a fresh grant.
func (b *Budget) Overdrawn() bool {
	const grants = 1024
	over := func(k Kind) bool { return b.used[k]-b.limit[k] > max(b.limit[k], grants*b.grant[k]) }
	return over(Bytes) || over(Slots)
}

// release gives withheld credit back, as far as the budget has room for its messages.
func (b *Budget) release(k Kind) {
	for r := b.withholding[k].First(); r != nil && b.used[k] < b.limit[k]; r = b.withholding[k].First() {
		n := min(b.limit[k]-b.used[k], r.withheld[k])
		b.used[k] += n
		r.withhold(k, -n)
		r.owed[k] += n
		r.Repay()
	}
}

// A Payer sends credit to the peer of one flow. Full says that bytes are withheld.
type Payer interface {
	Pay(credit Amounts, full bool)
}

// A Receiver is the credit that the peer of one flow has spent.
type Receiver struct {
	owed     Amounts // free to be given back
	withheld Amounts // spent on messages beyond the budget
	grant    Amounts
	toldFull bool
	budget   *Budget
	payer    Payer
	nodes    [2]container.Node[Receiver]
}

// Init prepares a receiver, which must not be copied afterwards.
func (r *Receiver) Init(b *Budget, p Payer) {
	r.grant, r.budget, r.payer = b.grant, b, p
	r.nodes[Bytes].Owner, r.nodes[Slots].Owner = r, r
}

// Owed and Withheld together are what the peer has spent.
func (r *Receiver) Owed() Amounts     { return r.owed }
func (r *Receiver) Withheld() Amounts { return r.withheld }

// ToldFull is what the last call of Pay said.
func (r *Receiver) ToldFull() bool { return r.toldFull }

// Affords reports whether the sender had credit for a message that is arriving.
func (r *Receiver) Affords(k Kind, cost int) bool {
	return cost+r.owed[k]+r.withheld[k] <= r.grant[k]
}

// Owe frees the credit of an eager message that needs no memory. Repay must follow,
// unless DueAfter has said that it would do nothing.
func (r *Receiver) Owe(cost int) { r.owed[Bytes] += cost }

// DueAfter reports whether owing that much more would make it time to Repay.
func (r *Receiver) DueAfter(cost int) bool { return 2*(r.owed[Bytes]+cost) >= r.grant[Bytes] }

// RefundSlot gives back the credit of an announcement that needs no memory.
func (r *Receiver) RefundSlot() {
	r.owed[Slots]++
	r.Repay()
}

// Keep charges a message that has been stored.
func (r *Receiver) Keep(k Kind, cost int) {
	b := r.budget
	b.stored[k] += cost
	if cost <= b.limit[k]-b.used[k] {
		b.used[k] += cost
		r.owed[k] += cost
	} else {
		r.withhold(k, cost)
	}
	r.Repay()
}

// Free undoes Keep.
func (r *Receiver) Free(k Kind, cost int) {
	b := r.budget
	own := min(cost, r.withheld[k])
	b.stored[k] -= cost
	b.used[k] -= cost - own
	r.withhold(k, -own)
	r.owed[k] += own
	r.Repay()
	b.release(k)
}

// Abandon charges the budget with all the messages of a link that is down.
func (r *Receiver) Abandon() {
	for k, n := range r.withheld {
		r.budget.used[k] += n
		r.withhold(Kind(k), -n)
	}
}

func (r *Receiver) withhold(k Kind, change int) {
	was := r.withheld[k]
	r.withheld[k] += change
	if was == 0 && change > 0 {
		r.budget.withholding[k].Push(&r.nodes[k])
	} else if was > 0 && r.withheld[k] == 0 {
		r.budget.withholding[k].Remove(&r.nodes[k])
	}
}

// Repay sends credit if the sender might be waiting for it. Less than that goes
// with the next eager message.
func (r *Receiver) Repay() {
	full := r.withheld[Bytes] > 0
	bytesDue := 2*r.owed[Bytes] >= r.grant[Bytes]
	slotsDue := r.owed[Slots] > 0 && 2*(r.owed[Slots]+r.withheld[Slots]) >= r.grant[Slots]
	if bytesDue || slotsDue || full != r.toldFull {
		owed := r.owed
		r.owed, r.toldFull = Amounts{}, full
		r.payer.Pay(owed, full)
	}
}

// Piggyback is the bytes that an eager frame should carry back: none until they
// are worth the peer's time. Paid takes them off what is owed.
func (r *Receiver) Piggyback() int {
	if 8*r.owed[Bytes] >= r.grant[Bytes] {
		return r.owed[Bytes]
	}
	return 0
}

// Paid says that a frame has carried what Piggyback returned.
func (r *Receiver) Paid(bytes int) { r.owed[Bytes] -= bytes }
