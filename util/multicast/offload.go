package multicast

import (
	"fmt"
	"log/slog"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// The members form a tree under a chunk's root, which multicasts it. Each member that has
// the whole chunk then does this with each of its children, over their link:
//
//	parent                          child
//	  | -- sent, with the piece size --> |  collects the datagrams
//	  | <-- the pieces that are missing  |
//	  | -- those pieces, if any -------> |  and turns to its own children
//
// So no timer is needed, a loss costs one repair, and the root stays at most a
// chunk ahead of each level of the tree.

const (
	fanOut = 8
	// quietTime is the gap after which the rest of a chunk is taken to be lost.
	quietTime = 250 * time.Microsecond

	// A trial is a few small broadcasts, since a switch may take a moment to learn of a member.
	trialChunks = 4
	trialPieces = 4
	trialQuiet  = 2 * time.Millisecond
)

// A stage is what an offload does next for its chunk.
type stage uint8

const (
	begin stage = iota
	answer
	tell
	repair
)

type offload struct {
	fabric.UnsupportedOffload
	fabric.OffloadConfig
	log   *slog.Logger
	group group

	collective fabric.Collective
	block      int // bytes from each root
	done       int // bytes of Dst before the chunk
	heard      bool
	posted     bool

	stage    stage
	chunk    chunk
	root     int
	wanted   [][]byte
	children [fanOut]child
}

type child struct {
	missing pieceSet
	pieces  [][]byte
}

func (o *offload) Start(c fabric.Collective) error {
	o.block, o.done, o.stage = len(c.Dst), 0, begin
	switch c.Kind {
	case fabric.CollectiveTrial:
		o.block = trialPieces * leastPiece
		c.Dst = make([]byte, trialChunks*o.block)
	case fabric.CollectiveAllgather:
		o.block = len(c.Src)
		copy(c.Dst[o.Rank*o.block:], c.Src)
	case fabric.CollectiveBroadcast:
	default:
		return fmt.Errorf("collective %d over multicast: %w", c.Kind, fabric.ErrNotSupported)
	}
	o.collective = c
	return nil
}

func (o *offload) Advance(ended []fabric.Completion) (_ fabric.Advanced, err error) {
	for o.posted = false; !o.posted && err == nil; {
		switch o.stage {
		case begin:
			if o.done == len(o.collective.Dst) {
				return fabric.OffloadEnded, o.end()
			}
			err = o.begin()
		case answer:
			err = o.answer(ended[0].Data)
		case tell:
			err = o.tell()
		case repair:
			err = o.repair()
		}
	}
	return fabric.OffloadPosted, err
}

func (o *offload) isTrial() bool { return o.collective.Kind == fabric.CollectiveTrial }

func (o *offload) begin() error {
	c := &o.collective
	if o.root = c.Root; c.Kind == fabric.CollectiveAllgather {
		o.root = o.done / o.block
	}
	o.chunk.number++
	o.chunk.data = c.Dst[o.done:][:min(chunkSize, o.block-o.done%o.block)]
	if o.Rank != o.root {
		o.stage = answer
		return o.recv(o.parent(), nil, nil)
	}
	o.stage = tell
	if o.isTrial() {
		return o.group.send(&o.chunk, leastPiece)
	}
	return o.group.send(&o.chunk, o.group.piece)
}

func (o *offload) answer(piece uint64) error {
	c, quiet := &o.chunk, quietTime
	if piece < leastPiece || piece > largestPiece {
		return fmt.Errorf("%w: a broadcast in pieces of %d bytes", fabric.ErrProtocol, piece)
	}
	if c.piece = int(piece); o.isTrial() && !o.heard {
		quiet = trialQuiet
	}
	if err := o.group.collect(c, quiet); err != nil {
		return err
	}
	o.stage, o.heard = tell, o.heard || c.left < c.pieces()
	if c.left == 0 {
		return o.send(o.parent(), nil, nil)
	}
	if err := o.send(o.parent(), c.missing[:], nil); err != nil {
		return err
	}
	o.wanted = c.list(o.wanted[:0], &c.missing)
	return o.recv(o.parent(), o.wanted[0], o.wanted[1:])
}

func (o *offload) tell() (err error) {
	o.stage = repair
	for i := 0; i < o.childCount() && err == nil; i++ {
		err = o.send(o.child(i), nil, nil)
	}
	for i := 0; i < o.childCount() && err == nil; i++ {
		o.children[i].missing = pieceSet{}
		err = o.recv(o.child(i), o.children[i].missing[:], nil)
	}
	if o.Rank == o.root && err == nil { // it hears itself, and that would fill its socket
		err = o.group.drain(&o.chunk)
	}
	return err
}

func (o *offload) repair() (err error) {
	o.stage, o.done = begin, o.done+len(o.chunk.data)
	for i := 0; i < o.childCount() && err == nil; i++ {
		c := &o.children[i]
		if c.pieces = o.chunk.list(c.pieces[:0], &c.missing); len(c.pieces) > 0 {
			err = o.send(o.child(i), c.pieces[0], c.pieces[1:])
		}
	}
	return err
}

// end lets go of the caller's buffers.
func (o *offload) end() (err error) {
	if o.isTrial() && !o.heard && o.Rank != o.root {
		err = fmt.Errorf("%w: this member does not hear the group; a router, a firewall or the choice of interface may be in the way", fabric.ErrNotSupported)
		o.warn(err)
	}
	o.collective, o.chunk.data = fabric.Collective{}, nil
	clear(o.wanted[:cap(o.wanted)])
	for i := range o.children {
		pieces := o.children[i].pieces
		clear(pieces[:cap(pieces)])
	}
	return err
}

func (o *offload) Close() error { return o.group.close() }

// The tree is a heap, in which the root is node 0.

func (o *offload) node() int                   { return (o.Rank - o.root + len(o.Members)) % len(o.Members) }
func (o *offload) member(node int) fabric.Peer { return o.Members[(node+o.root)%len(o.Members)] }
func (o *offload) parent() fabric.Peer         { return o.member((o.node() - 1) / fanOut) }
func (o *offload) child(i int) fabric.Peer     { return o.member(o.node()*fanOut + 1 + i) }
func (o *offload) childCount() int             { return min(fanOut, len(o.Members)-o.node()*fanOut-1) }

func (o *offload) send(to fabric.Peer, buf []byte, rest [][]byte) error {
	o.posted = true
	return o.Channel.Send(buf, fabric.SendOp{To: to, Tag: o.collective.Tag, Data: uint64(o.chunk.piece), Rest: rest, Request: o.Request})
}

func (o *offload) recv(from fabric.Peer, buf []byte, rest [][]byte) error {
	o.posted = true
	return o.Channel.Recv(buf, fabric.RecvOp{From: from, Tag: o.collective.Tag, Rest: rest, Request: o.Request})
}
