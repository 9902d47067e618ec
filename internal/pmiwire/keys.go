package pmiwire

// Package comm puts these keys, each with its rank after it, and "weft run" watches for them.
const (
	// FailingKey is put by a rank that is about to fail, before it closes any link.
	FailingKey = "weft-failing-"
	// FinishedKey is put in the same way by a rank that closes the world.
	FinishedKey = "weft-finished-"
)

// Over PMI-1, package pmi stores a value in pieces, under KEY.0, KEY.1 and so on. Each piece is
// one of these marks, which says whether another follows, and then bytes in hex.
const (
	MarkMore = "m"
	MarkLast = "z"
)
