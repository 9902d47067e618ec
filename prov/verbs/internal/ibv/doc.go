// Package ibv binds libibverbs and librdmacm, and holds all the cgo
// of the verbs provider. Without the build tag verbs it is empty.
//
// The libraries are loaded at run time, so a program starts on a machine that
// lacks them. The device sees memory only as numbers: whoever passes an address
// keeps that memory pinned, or has it outside the Go heap.
package ibv
