package comm

import (
	"context"
	"slices"
)

// A Grid gives the ranks of a communicator places in a box of any number of dimensions. Ranks
// run through it as the elements of nested arrays do: the last coordinate changes fastest.
//
// A method panics, as an index would, if it is given a dimension or a number of coordinates
// that the grid does not have.
type Grid struct {
	comm *Comm
	axes []Axis
}

// An Axis is one dimension of a [Grid].
type Axis struct {
	Len      int  // the number of ranks along it, or 0 to have that chosen
	Periodic bool // its ends are neighbours
}

// NewGrid lays out the ranks of c, all of which it must hold. It sends nothing. Lengths of 0 are
// chosen as nearly equal as they can be, the longest first.
func NewGrid(c *Comm, axes ...Axis) (*Grid, error) {
	left, free := c.Size(), 0
	for _, a := range axes {
		switch {
		case a.Len == 0:
			free++
		case a.Len < 0 || left%a.Len != 0:
			return nil, failed("new grid", invalid("the lengths in %v do not divide the %d ranks", axes, c.Size()))
		default:
			left /= a.Len
		}
	}
	lengths, ok := factor(left, free, left)
	if !ok {
		return nil, failed("new grid", invalid("the axes %v have room for %d of the %d ranks", axes, c.Size()/left, c.Size()))
	}
	g := &Grid{c, slices.Clone(axes)}
	for i := range g.axes {
		if g.axes[i].Len == 0 {
			g.axes[i].Len, lengths = lengths[0], lengths[1:]
		}
	}
	return g, nil
}

// factor returns so many falling numbers, none above most, whose product is n. Each is as small as
// those before it allow.
func factor(n, count, most int) ([]int, bool) {
	if count == 0 {
		return nil, n == 1
	}
	for first := 1; first <= min(n, most); first++ {
		if n%first == 0 {
			if rest, ok := factor(n/first, count-1, first); ok {
				return append([]int{first}, rest...), true
			}
		}
	}
	return nil, false
}

// Comm returns the communicator whose ranks are in the grid.
func (g *Grid) Comm() *Comm { return g.comm }

// Axes returns the grid's dimensions, with all their lengths.
func (g *Grid) Axes() []Axis { return slices.Clone(g.axes) }

// Coords returns the place of a rank, or nil if there is no such rank.
func (g *Grid) Coords(rank int) []int {
	if g.comm.checkRank(rank) != nil {
		return nil
	}
	coords := make([]int, len(g.axes))
	for i, a := range slices.Backward(g.axes) {
		coords[i], rank = rank%a.Len, rank/a.Len
	}
	return coords
}

// At returns the rank at a place. Beyond the end of an axis that is not periodic, that is [NoRank].
func (g *Grid) At(coords ...int) int { return g.from(0, coords) }

// Neighbor returns the rank that is so far from the caller along each axis, as At does.
func (g *Grid) Neighbor(offsets ...int) int { return g.from(g.comm.Rank(), offsets) }

func (g *Grid) from(origin int, offsets []int) int {
	if len(offsets) != len(g.axes) {
		panic(invalid("%d coordinates for a grid of %d dimensions", len(offsets), len(g.axes)))
	}
	rank, step := 0, 1
	for i, a := range slices.Backward(g.axes) {
		x := origin/step%a.Len + offsets[i]
		if a.Periodic {
			x = (x%a.Len + a.Len) % a.Len
		} else if x < 0 || x >= a.Len {
			return NoRank
		}
		rank, step = rank+x*step, step*a.Len
	}
	return rank
}

// Shift returns the ranks to receive from and to send to, when all data moves so far along an axis.
func (g *Grid) Shift(axis, by int) (from, to int) {
	var few [8]int
	offsets := append(few[:0], make([]int, len(g.axes))...)
	offsets[axis] = -by
	from = g.Neighbor(offsets...)
	offsets[axis] = by
	return from, g.Neighbor(offsets...)
}

// Split returns the caller's line or plane along these axes, which keep their order in g. It
// is a [Comm.Split], so close the new grid's communicator.
func (g *Grid) Split(ctx context.Context, axes ...int) (*Grid, error) {
	corner, sub := g.Coords(g.comm.Rank()), new(Grid)
	for _, axis := range slices.Compact(slices.Sorted(slices.Values(axes))) {
		corner[axis], sub.axes = 0, append(sub.axes, g.axes[axis])
	}
	var err error
	if sub.comm, err = g.comm.Split(ctx, g.At(corner...), 0); err != nil {
		return nil, err
	}
	return sub, nil
}
