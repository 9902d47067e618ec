package shm

// A set holds values in no order. Each value keeps its own place, so that adding or
// removing one costs the same however many there are. A loop from the back may
// remove the value that it is at.
type set[T any] []setEntry[T]

type setEntry[T any] struct {
	value *T
	place *place
}

// A place is a value's index in one set plus 1, or 0 if it is not there.
type place int32

// add does nothing if the value is there already.
func (s *set[T]) add(v *T, at *place) {
	if *at == 0 {
		*s = append(*s, setEntry[T]{v, at})
		*at = place(len(*s))
	}
}

// remove fills the gap with the last value. It does nothing if the place is 0.
func (s *set[T]) remove(at *place) {
	if *at == 0 {
		return
	}
	all, last := *s, len(*s)-1
	all[*at-1] = all[last]
	*all[last].place = *at
	all[last], *at = setEntry[T]{}, 0
	*s = all[:last]
}
