package container

// Groups is a list for each key. It holds no memory while it is empty.
type Groups[K comparable, T any] struct {
	lists map[K]List[T]
}

// Add puts a node at the back of its key's list.
func (g *Groups[K, T]) Add(key K, n *Node[T]) {
	if g.lists == nil {
		g.lists = map[K]List[T]{}
	}
	list := g.lists[key]
	list.Push(n)
	g.lists[key] = list
}

// Remove undoes Add.
func (g *Groups[K, T]) Remove(key K, n *Node[T]) {
	list := g.lists[key]
	list.Remove(n)
	switch {
	case !list.Empty():
		g.lists[key] = list
	case len(g.lists) == 1:
		g.lists = nil
	default:
		delete(g.lists, key)
	}
}

// Append appends the elements that have the key.
func (g *Groups[K, T]) Append(to []*T, key K) []*T {
	list := g.lists[key]
	for v := range list.All() {
		to = append(to, v)
	}
	return to
}
