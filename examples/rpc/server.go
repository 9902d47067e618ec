package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/dispatch"
)

const (
	workers = 64 // further requests wait in the endpoint, which bounds them
	// longestCall bounds the time for which a client that freezes can hold a worker.
	longestCall = time.Minute
)

// A procedure returns a small output. Its context ends at the caller's deadline.
type procedure func(context.Context, *call) ([]byte, error)

// A call is a request, as a procedure sees it.
type call struct {
	request
	server *server
	client fabric.Peer
}

func (c *call) pull(ctx context.Context, buf []byte, offset uint64) error {
	return c.server.Read(ctx, buf, fabric.RMAOp{Peer: c.client, Region: c.Bulk, Offset: offset})
}

func (c *call) push(ctx context.Context, buf []byte, offset uint64) error {
	return c.server.Write(ctx, buf, fabric.RMAOp{Peer: c.client, Region: c.Bulk, Offset: offset})
}

// A server keeps nothing for a client. The endpoint gives each a handle, and reclaims it.
type server struct {
	node
	procedures map[string]procedure
	left       chan struct{} // a client has
	stop       context.CancelFunc
	working    sync.WaitGroup
}

func listen(hints fabric.Hints, address, key string, procedures map[string]procedure) (s *server, err error) {
	s = &server{procedures: procedures, left: make(chan struct{}, 1)}
	s.node, err = openNode(hints, fabric.EndpointConfig{Listen: address, Key: key}, dispatch.Config{ReportLoss: true, Handler: s.noteLoss})
	if err != nil {
		return nil, err
	}
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	for range workers {
		s.working.Go(func() { s.work(ctx) })
	}
	return s, nil
}

func (s *server) noteLoss(context.Context, fabric.Completion) {
	select {
	case s.left <- struct{}{}:
	default:
	}
}

func (s *server) work(ctx context.Context) {
	for buf := make([]byte, maxMessage); ctx.Err() == nil; {
		// An error concerns one request, such as one that is too long.
		if got, err := s.Recv(ctx, buf, fabric.RecvOp{Ignore: replyBit - 1}); err == nil {
			s.answer(ctx, got, buf[:got.Len])
		}
	}
}

func (s *server) answer(ctx context.Context, got fabric.Completion, text []byte) {
	var r reply
	c := &call{server: s, client: got.Peer}
	err := json.Unmarshal(text, &c.request)
	if err == nil {
		r.Output, err = s.run(ctx, c)
	}
	if err != nil {
		r = reply{Error: err.Error(), Late: errors.Is(err, context.DeadlineExceeded)}
	}
	text, _ = json.Marshal(r) // it cannot fail on these types
	ctx, cancel := context.WithTimeout(ctx, longestCall)
	defer cancel()
	_ = s.Send(ctx, text, fabric.SendOp{To: got.Peer, Tag: replyBit | got.Tag}) // a client that has gone needs none
}

func (s *server) run(ctx context.Context, c *call) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, min(c.Left, longestCall))
	defer cancel()
	if p := s.procedures[c.Procedure]; p != nil {
		return p(ctx, c)
	} else if c.Procedure != "" {
		return nil, fmt.Errorf("no procedure %.64q", c.Procedure)
	}
	return nil, nil
}

// shutdown frees the address for a successor, and asks the clients to go there. It serves them until
// all have gone, since only a client knows that no request is on its way. If ctx ends first, it cuts them off.
func (s *server) shutdown(ctx context.Context) error {
	defer s.working.Wait()
	defer s.close()
	defer s.stop()
	if err := s.ep.SetListening(false); err != nil {
		return err
	}
	for _, client := range s.ep.PeerStats() {
		if client.Path != "" {
			_ = s.PostSend(ctx, nil, fabric.SendOp{To: client.Peer, Tag: tagGoAway}) // it may have gone already
		}
	}
	for s.ep.Stats().Links > 0 {
		select {
		case <-s.left:
		case <-ctx.Done():
			return fmt.Errorf("cut off %d clients: %w", s.ep.Stats().Links, ctx.Err())
		}
	}
	return nil
}
