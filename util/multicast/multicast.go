// Package multicast runs broadcasts and allgathers over a multicast group, so that a member
// sends its bytes once. What is lost is repaired over the members' ordinary links.
//
// Give an [Offloader] to package coll, or set Multicast in package comm.
package multicast

import (
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"

	"github.com/weft-fabric/weft/fabric"
)

// DefaultPort is that of the groups, unless the Offloader names another.
const DefaultPort = 23617

// Below these, the round trips cost more than the bytes that are saved.
const (
	leastBlock   = 32 << 10
	leastMembers = 3
)

// An Offloader is a [fabric.Offloader]. For each group that uses it, it opens a datagram
// endpoint with a queue of its own, and joins a random group in 239.192.0.0/14.
type Offloader struct {
	// Domain and Limits are those of a provider with [fabric.Multicast]. Without that, or
	// with no Domain, the members fall back to messages.
	Domain fabric.Domain
	Limits fabric.Limits
	// Port is the same on all members. The default is [DefaultPort].
	Port uint16
	// Logger, if set, is told why this member makes a group fall back.
	Logger *slog.Logger
}

// Accepts takes broadcasts and allgathers of 32 KiB or more from a member, among three or more.
func (Offloader) Accepts(kind fabric.CollectiveKind, block, members int) bool {
	return (kind == fabric.CollectiveBroadcast || kind == fabric.CollectiveAllgather) && block >= leastBlock && members >= leastMembers
}

// Offload joins the group.
func (f Offloader) Offload(cfg fabric.OffloadConfig) (fabric.Offload, error) {
	o := &offload{OffloadConfig: cfg, log: cmp.Or(f.Logger, slog.New(slog.DiscardHandler))}
	// The address shows three bytes of the ID, and the rest is still secret.
	name, err := fabric.ParseName(fmt.Sprintf("239.%d.%d.%d:%d", 192+cfg.ID[0]%4, cfg.ID[1], cfg.ID[2], cmp.Or(f.Port, DefaultPort)))
	if err == nil && (f.Domain == nil || f.Limits.DatagramSize < leastPiece) {
		err = fmt.Errorf("%w: the provider has no datagrams, or its domain is unknown or demands encryption", fabric.ErrNotSupported)
	}
	if err == nil {
		err = o.group.open(f.Domain, name.WithKey(hex.EncodeToString(cfg.ID[:])), min(f.Limits.DatagramSize, largestPiece))
	}
	if err != nil {
		o.warn(err)
		return nil, errors.Join(err, o.Close())
	}
	return o, nil
}

func (o *offload) warn(why error) {
	o.log.Warn("collectives do without multicast", "rank", o.Rank, "error", why)
}
