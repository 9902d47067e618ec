package comm

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/request"
)

// A parcel is bytes that go from one rank to another while the world is not open: the cards
// before, and a profile after. An empty message with the size as its data goes ahead.

// The tags of the parcels' first messages.
const (
	cardsParcel = 2 * iota
	profileParcel
)

// withParcels gives use a channel for them.
func (j *job) withParcels(use func(parcels) error) error {
	ch, err := request.OpenChannel(j.ep.Endpoint, fabric.ChannelConfig{Number: parcelChannel, Handler: func(fabric.Completion) {}, Expendable: true})
	if err != nil {
		return err
	}
	r, err := ch.NewRequest()
	if err == nil {
		err = use(parcels{ch, r})
	}
	return errors.Join(err, ch.Close())
}

type parcels struct {
	channel fabric.Channel
	request fabric.Request
}

// send returns when each peer has the parcel, or is lost.
func (p parcels) send(ctx context.Context, tag uint64, data []byte, to ...fabric.Peer) error {
	var errs []error
	for _, peer := range to {
		errs = append(errs,
			p.channel.Send(nil, fabric.SendOp{To: peer, Tag: tag, Data: uint64(len(data)), Request: p.request}),
			p.channel.Send(data, fabric.SendOp{To: peer, Tag: tag + 1, Flags: fabric.Delivered, Request: p.request}))
	}
	_, err := p.request.Wait(ctx)
	return errors.Join(append(errs, err)...)
}

// receive takes a parcel of at most limit bytes.
func (p parcels) receive(ctx context.Context, tag uint64, from fabric.Peer, limit int) ([]byte, error) {
	size, err := p.receivePart(ctx, tag, from, nil)
	if err != nil {
		return nil, err
	} else if size > uint64(limit) {
		_, _ = p.receivePart(ctx, tag+1, from, nil) // so that its sender goes on
		return nil, fmt.Errorf("%w: %d bytes, where the limit is %d", fabric.ErrProtocol, size, limit)
	}
	data := make([]byte, size)
	_, err = p.receivePart(ctx, tag+1, from, data)
	return data, err
}

func (p parcels) receivePart(ctx context.Context, tag uint64, from fabric.Peer, into []byte) (data uint64, err error) {
	if err := p.channel.Recv(into, fabric.RecvOp{From: from, Tag: tag, Request: p.request}); err != nil {
		return 0, err
	}
	results, err := p.request.Wait(ctx)
	return results[0].Data, err
}
