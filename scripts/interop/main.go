// Interop is one rank of a job in which some ranks are built from the latest
// release and some from this tree. scripts/test-interop builds and runs it.
//
// It uses only the released API, except in unreleased.go. Every job checks comm.
// A job of two also checks endpoints and streams, which rank 0 dials.
package main

import (
	"bytes"
	"context"
	"encoding"
	"errors"
	"fmt"
	"log"
	"runtime/debug"
	"time"

	"github.com/weft-fabric/weft/comm"
)

// A job is this rank's view of the others. Its communicator also carries names
// and handles, and keeps the ranks in step.
type job struct {
	ctx        context.Context
	world      *comm.Comm
	rank, size int
}

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	world := value(comm.Join(ctx))
	j := &job{ctx: ctx, world: world, rank: world.Rank(), size: world.Size()}
	log.SetFlags(0)
	if j.size == 2 {
		checkEndpoints(j)
		j.run("stream", func() { checkStream(j) })
	}
	checkComm(j)
	must(world.Close())
}

// run runs one check on every rank.
func (j *job) run(name string, check func()) {
	log.SetPrefix(fmt.Sprintf("rank %d, %s: ", j.rank, name))
	check()
	j.meet()
}

func (j *job) meet() { must(comm.Barrier(j.ctx, j.world)) }

// tell gives a name or a handle to the other rank of two, which calls hear.
func (j *job) tell(v encoding.TextMarshaler) {
	must(comm.Send(j.ctx, j.world, value(v.MarshalText()), 1-j.rank, 0))
}

func (j *job) hear(v encoding.TextUnmarshaler) {
	text := make([]byte, 4096)
	status := value(comm.Recv(j.ctx, j.world, text, 1-j.rank, 0))
	must(v.UnmarshalText(text[:status.Count]))
}

func must(err error) {
	if err != nil {
		log.Fatalf("%v\n%s", err, debug.Stack())
	}
}

func value[T any](v T, err error) T {
	must(err)
	return v
}

func equal[T comparable](what string, got, want T) {
	if got != want {
		must(fmt.Errorf("%s is %v; want %v", what, got, want))
	}
}

func fails(got, want error) {
	if !errors.Is(got, want) {
		must(fmt.Errorf("the error is %q; want %q", fmt.Sprint(got), want.Error()))
	}
}

// pattern returns bytes that depend on the seed and on their position.
func pattern(seed, size int) []byte {
	buf := make([]byte, size)
	for i := range buf {
		buf[i] = byte(1 + seed*31 + i + i>>8 + i>>16)
	}
	return buf
}

func holds(buf []byte, seed, size int) {
	if !bytes.Equal(buf, pattern(seed, size)) {
		must(fmt.Errorf("wrong payload: got %d bytes; want the %d of pattern %d", len(buf), size, seed))
	}
}
