// Package pmix is a client of the PMIx server that Open MPI's mpirun and
// "srun --mpi=pmix" run on each host. It speaks the wire protocol of OpenPMIx, which
// no standard describes: the reference is that library's source, in src/mca/ptl
// (the connection), src/mca/bfrops (values) and src/server (requests).
package pmix

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"strconv"
	"sync"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

type command byte

const (
	commandAbort    command = 1
	commandCommit   command = 2
	commandFence    command = 3
	commandGet      command = 4
	commandFinalize command = 5
	commandPublish  command = 6
	commandLookUp   command = 7
)

const (
	everyRank   = math.MaxUint32 - 1
	undescribed = 1   // a buffer that does not name the kind of each array
	firstTag    = 100 // those below are for news
	// maxAnswer is for the description of a job, which has a few hundred bytes for each rank.
	maxAnswer = 256 << 20
)

// A status is a return code of PMIx that is not zero.
type status int32

const statusNotFound status = -46

func (s status) Error() string { return "PMIx status " + strconv.Itoa(int(s)) }

// A Client is one rank's connection. Abort and Close may come at any time, and the
// other calls one after another.
type Client struct {
	server Server
	size   int
	conn   net.Conn
	index  uint32
	store  store

	mu      sync.Mutex
	tag     uint32
	waiting map[uint32]chan []byte // by tag

	ended chan struct{} // closed when nothing more can be read
	cause error         // why; set before that
}

// Connect greets the server, and asks it for the size of the job.
func Connect(ctx context.Context, server Server) (*Client, error) {
	conn, index, err := server.dial(ctx)
	if err != nil {
		return nil, err
	}
	c := &Client{server: server, conn: conn, index: index, tag: firstTag,
		waiting: map[uint32]chan []byte{}, ended: make(chan struct{})}
	c.store = newStore(c)
	go c.read()
	size, err := c.fetch(ctx, everyRank, "pmix.job.size")
	if err == nil && (size.number <= uint64(server.rank) || size.number > math.MaxInt32) {
		err = fmt.Errorf("%w: its PMIx server says that it is %d", pmiwire.ErrLost, size.number)
	}
	if err != nil {
		_ = c.Close() // which the server takes for a failure of the job
		return nil, fmt.Errorf("the size of the job: %w", err)
	}
	c.size = int(size.number)
	return c, nil
}

// Size is the number of ranks.
func (c *Client) Size() int { return c.size }

// Barrier publishes a batch, and waits until every rank has done so.
func (c *Client) Barrier(ctx context.Context, batch pmiwire.Batch) error {
	return c.store.barrier(ctx, batch)
}

// Get returns a value that was published, even by a rank that has exited.
func (c *Client) Get(ctx context.Context, key string) (value []byte, found bool, err error) {
	return c.store.get(ctx, key)
}

// fence is the request for a barrier of all ranks, but for its options.
func (c *Client) fence() *packer {
	return c.request(commandFence).one().size(1).one().text(c.server.namespace).integer(unsigned32, everyRank)
}

// fetch returns a value that the server must have.
func (c *Client) fetch(ctx context.Context, rank uint32, key string) (value, error) {
	get := c.request(commandGet).one().text(c.server.namespace).one().integer(unsigned32, int64(rank)).option("pmix.immediate").one().text(key)
	answer, err := c.call(ctx, get)
	if err != nil {
		return value{}, err
	}
	v, err := answer.find(rank, key)
	if errors.Is(err, errAbsent) {
		err = fmt.Errorf("%w: its PMIx server was asked for %s, and %w", pmiwire.ErrLost, key, err)
	}
	return v, err
}

// Finalize says that this rank is done.
func (c *Client) Finalize(ctx context.Context) error {
	select {
	case <-c.ended:
		return c.cause
	default:
	}
	_, err := c.call(ctx, c.request(commandFinalize))
	if errors.Is(err, errHungUp) { // PMIx 3 may do so before it has sent its answer
		return nil
	}
	return err
}

// Abort returns when the launcher has taken the request to end the job.
func (c *Client) Abort(ctx context.Context, status int) error {
	message := fmt.Sprintf("rank %d aborted the job with status %d", c.server.rank, status)
	_, err := c.call(ctx, c.request(commandAbort).one().integer(signed32, int64(int32(status))).one().text(message).one().size(0))
	return err
}

// Close hangs up, which ends the calls in progress.
func (c *Client) Close() error {
	err := c.conn.Close()
	<-c.ended
	return err
}

// A header comes before each message, high bytes first. An answer has its request's tag.
type header struct {
	Index, Tag, Length, _ uint32
}

func (c *Client) request(what command) *packer {
	return (&packer{encoding: c.server.encoding}).one().integer(byte8, int64(what))
}

// call returns what follows the status in the answer.
func (c *Client) call(ctx context.Context, request *packer) (*unpacker, error) {
	answers := make(chan []byte, 1)
	c.mu.Lock()
	tag := c.tag
	c.tag++
	c.waiting[tag] = answers
	c.mu.Unlock()

	message, _ := binary.Append(nil, binary.BigEndian, header{Index: c.index, Tag: tag, Length: uint32(len(request.b))})
	// A write cannot be cut short without spoiling the stream for Abort. Close ends it.
	go func() { _, _ = c.conn.Write(append(message, request.b...)) }() // read reports a failure

	answer := &unpacker{encoding: c.server.encoding}
	select {
	case answer.b = <-answers:
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-c.ended:
		if len(answers) == 0 {
			return nil, c.cause
		}
		answer.b = <-answers
	}
	if code := status(answer.one().integer(signed32)); code != 0 {
		return nil, fmt.Errorf("the launcher refused, as it does when a rank has failed: %w", code)
	}
	return answer, answer.err
}

var errHungUp = errors.New("its PMIx server closed the connection")

func (c *Client) read() {
	defer close(c.ended)
	r := bufio.NewReader(c.conn)
	// Up to PMIx 3.1.2 the handshake has one more word, which shows in where the first tag is.
	if b, err := r.Peek(12); err == nil && !c.server.varints && binary.BigEndian.Uint32(b[4:]) != firstTag && binary.BigEndian.Uint32(b[8:]) == firstTag {
		_, _ = r.Discard(4) // Peek has seen them
	}
	for {
		tag, body, err := readMessage(r)
		if errors.Is(err, io.EOF) {
			err = errHungUp
		}
		if err != nil {
			c.cause = fmt.Errorf("%w: %w", pmiwire.ErrLost, err)
			return
		}
		c.mu.Lock()
		if answers := c.waiting[tag]; answers != nil { // or else it is news, which we did not ask for
			answers <- body
			delete(c.waiting, tag)
		}
		c.mu.Unlock()
	}
}

func readMessage(r io.Reader) (tag uint32, body []byte, err error) {
	var h header
	if err := binary.Read(r, binary.BigEndian, &h); err != nil {
		return 0, nil, err
	} else if h.Length > maxAnswer {
		return 0, nil, fmt.Errorf("its PMIx server announced %d bytes; the limit is %d", h.Length, maxAnswer)
	}
	var b bytes.Buffer // grows only as bytes arrive
	_, err = io.CopyN(&b, r, int64(h.Length))
	return h.Tag, b.Bytes(), err
}
