package container

const smallMap = 64

// Groups is a list for each key.
type Groups[K comparable, T any] struct {
	lists map[K]List[T]
	large bool // the map has grown, and is to be dropped once it is empty
}

// Add puts a node at the back of its key's list.
func (g *Groups[K, T]) Add(key K, n *Node[T]) {
	if g.lists == nil {
		g.lists = map[K]List[T]{}
	}
	list := g.lists[key]
	list.Push(n)
	g.lists[key] = list
	g.large = g.large || len(g.lists) > smallMap
}

// Remove undoes Add.
func (g *Groups[K, T]) Remove(key K, n *Node[T]) {
	list := g.lists[key]
	list.Remove(n)
	switch {
	case !list.Empty():
		g.lists[key] = list
	case len(g.lists) == 1 && g.large:
		*g = Groups[K, T]{}
	default:
		delete(g.lists, key)
	}
}

// First returns the first element that has the key, or nil.
func (g *Groups[K, T]) First(key K) *T {
	list := g.lists[key]
	return list.First()
}

// Append appends the elements that have the key.
func (g *Groups[K, T]) Append(to []*T, key K) []*T {
	list := g.lists[key]
	for v := range list.All() {
		to = append(to, v)
	}
	return to
}
