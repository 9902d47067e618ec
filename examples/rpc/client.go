package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/dispatch"
)

const redialPause = 20 * time.Millisecond

// A client is safe for use from many goroutines. It never repeats a request, so a procedure runs at most once.
type client struct {
	hints  fabric.Hints
	server fabric.Name

	mu       sync.Mutex
	current  *session // or nil
	sessions sync.WaitGroup
}

// A session is an endpoint with a link to one server. During a restart a client has two.
type session struct {
	node
	server fabric.Peer
	lastID atomic.Uint64
	calls  sync.WaitGroup
	leave  context.CancelFunc
}

// call runs a procedure, which may read and write bulk. Once it returns, for whatever reason, the server
// can touch bulk no more.
func (c *client) call(ctx context.Context, procedure string, input, bulk []byte) ([]byte, error) {
	s, err := c.acquire(ctx)
	if err != nil {
		return nil, err
	}
	defer s.calls.Done()
	r := request{Procedure: procedure, Input: input}
	if len(bulk) > 0 {
		region, err := s.ep.Register(bulk, fabric.RegionConfig{Access: fabric.RemoteRead | fabric.RemoteWrite})
		if err != nil {
			return nil, err
		}
		defer func() { _ = region.Close() }()
		r.Bulk = region.Handle()
	}
	return s.exchange(ctx, r)
}

func (s *session) exchange(ctx context.Context, r request) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	r.Left = longestCall
	if deadline, ok := ctx.Deadline(); ok {
		r.Left = time.Until(deadline)
	}
	text, err := json.Marshal(r)
	if err != nil {
		return nil, err
	} else if len(text) > maxMessage {
		return nil, fmt.Errorf("the request takes %d bytes, and the limit is %d: pass its input as bulk data", len(text), maxMessage)
	}
	id, buf := s.lastID.Add(1), make([]byte, maxMessage)
	got, err := s.Call(ctx, text, fabric.SendOp{To: s.server, Tag: id}, buf, fabric.RecvOp{From: s.server, Tag: replyBit | id})
	var answer reply
	if err == nil {
		err = json.Unmarshal(buf[:got.Len], &answer)
	}
	switch {
	case err != nil:
		return nil, err
	case answer.Late:
		return nil, context.DeadlineExceeded
	case answer.Error != "":
		return nil, errors.New(answer.Error)
	}
	return answer.Output, nil
}

// acquire returns a session that counts one more call. It waits for a server that is restarting.
func (c *client) acquire(ctx context.Context) (*session, error) {
	for {
		c.mu.Lock()
		if s := c.current; s != nil {
			s.calls.Add(1)
			c.mu.Unlock()
			return s, nil
		}
		c.mu.Unlock()
		err := c.connect(ctx)
		if err == nil {
			continue
		} else if !errors.Is(err, fabric.ErrPeerLost) || errors.Is(err, fabric.ErrNotAdmitted) {
			return nil, err
		}
		select {
		case <-time.After(redialPause):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

// connect greets the server, so that no request is risked on a dial.
func (c *client) connect(ctx context.Context) error {
	n, err := openNode(c.hints, fabric.EndpointConfig{DialOnly: true}, dispatch.Config{})
	if err != nil {
		return err
	}
	s := &session{node: n}
	peers, err := n.av.InsertContext(ctx, c.server)
	if err == nil { // replies that come after their deadline are dropped
		s.server = peers[0]
		err = s.PostRecv(ctx, nil, fabric.RecvOp{Tag: replyBit, Ignore: replyBit - 1, Flags: fabric.Discard})
	}
	if err == nil {
		_, err = s.exchange(ctx, request{})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil || c.current != nil { // another call may have been quicker
		c.sessions.Go(s.close)
		return err
	}
	life, leave := context.WithCancel(context.Background())
	c.current, s.leave = s, leave
	c.sessions.Go(func() { c.watch(life, s) })
	return nil
}

// watch ends a session when its server says so or is lost, or the client closes.
func (c *client) watch(ctx context.Context, s *session) {
	defer s.leave()
	_, _ = s.Recv(ctx, nil, fabric.RecvOp{From: s.server, Tag: tagGoAway})
	c.mu.Lock()
	c.current = nil
	c.mu.Unlock()
	s.calls.Wait()
	s.close()
}

// close follows the last call.
func (c *client) close() {
	c.mu.Lock()
	if c.current != nil {
		c.current.leave()
	}
	c.mu.Unlock()
	c.sessions.Wait()
}
