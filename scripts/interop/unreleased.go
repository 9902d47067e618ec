//go:build unreleased

package main

import "github.com/weft-fabric/weft/fabric"

// These are the calls that the release lacks, and that a released peer must still serve.

const (
	withData = fabric.WithData
	ordered  = fabric.Ordered
)

func registerOnDomain(n *node, memory []byte, config fabric.RegionConfig) (fabric.Region, error) {
	return n.dom.Register(memory, config)
}

func atomicRead(n *node, op fabric.AtomicOp) error {
	op.Kind = fabric.AtomicRead
	return n.ep.Atomic(nil, op)
}
