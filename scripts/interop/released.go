//go:build !unreleased

package main

import "github.com/weft-fabric/weft/fabric"

// These stand in for what unreleased.go does with calls that the release lacks.

const (
	withData fabric.Flags = 0
	ordered               = fabric.Fence
)

var registerOnDomain = registerOnEndpoint

func atomicRead(n *node, op fabric.AtomicOp) error {
	op.Kind, op.Type = fabric.AtomicOr, fabric.Uint32
	return n.ep.Atomic(make([]byte, len(op.Result)), op)
}
