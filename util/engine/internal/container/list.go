// Package container holds the engine's lists, queues and pools. In steady use none
// of them allocates, and each gives back the memory that a flood took.
package container

import "iter"

// A Node links its Owner into one [List] at a time.
type Node[T any] struct {
	next, prev *Node[T]
	Owner      *T
}

// Next returns the element after this one, or nil.
func (n *Node[T]) Next() *T { return n.next.owner() }

// Previous returns the element before this one, or nil.
func (n *Node[T]) Previous() *T { return n.prev.owner() }

func (n *Node[T]) owner() *T {
	if n == nil {
		return nil
	}
	return n.Owner
}

// A List is a doubly linked list of values that hold their own nodes.
type List[T any] struct {
	head, tail *Node[T]
}

// Empty reports whether the list has no element.
func (l *List[T]) Empty() bool { return l.head == nil }

// First returns the element at the front, or nil.
func (l *List[T]) First() *T { return l.head.owner() }

// Last returns the element at the back, or nil.
func (l *List[T]) Last() *T { return l.tail.owner() }

// Push adds a node at the back.
func (l *List[T]) Push(n *Node[T]) {
	n.next, n.prev = nil, l.tail
	if l.tail == nil {
		l.head = n
	} else {
		l.tail.next = n
	}
	l.tail = n
}

// PushFront adds a node at the front.
func (l *List[T]) PushFront(n *Node[T]) {
	n.next, n.prev = l.head, nil
	if l.head == nil {
		l.tail = n
	} else {
		l.head.prev = n
	}
	l.head = n
}

// Remove takes out a node that is in the list.
func (l *List[T]) Remove(n *Node[T]) {
	if n.prev == nil {
		l.head = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.tail = n.prev
	} else {
		n.next.prev = n.prev
	}
	n.next, n.prev = nil, nil // or a value that is kept for reuse would keep its neighbours
}

// All goes from front to back. The loop may remove the element that it is given.
func (l *List[T]) All() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for n := l.head; n != nil; {
			this := n.Owner
			n = n.next
			if !yield(this) {
				return
			}
		}
	}
}

// Backward is All from back to front.
func (l *List[T]) Backward() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for n := l.tail; n != nil; {
			this := n.Owner
			n = n.prev
			if !yield(this) {
				return
			}
		}
	}
}
