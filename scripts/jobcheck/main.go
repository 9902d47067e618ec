// Jobcheck is a rank that checks package pmi against a real launcher, for the scripts
// test-launchers and test-slurm.
//
//	jobcheck exchange DIR   prints "rank R of N on HOST"; the ranks share DIR
//	jobcheck abort          the last rank aborts the job with 42, while the others compute
//	jobcheck abort-and-stay the same, but it leaves it to the launcher to end it too
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/weft-fabric/weft/pmi"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	c, err := pmi.Connect(ctx)
	must(err)
	log.SetPrefix(fmt.Sprint("rank ", c.Rank(), ": "))
	switch {
	case len(os.Args) == 3 && os.Args[1] == "exchange":
		exchange(ctx, c, os.Args[2])
	case len(os.Args) == 2 && (os.Args[1] == "abort" || os.Args[1] == "abort-and-stay"):
		abort(ctx, c, os.Args[1] != "abort" && c.Aborted() == nil)
	default:
		log.Fatal("want exchange DIR, abort or abort-and-stay")
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// valueOf has no bytes for rank 0, and as many as can be for rank 1.
func valueOf(rank int) []byte {
	return bytes.Repeat([]byte{byte(rank), 0, '\n', '='}, []int{0, pmi.MaxValueSize / 4, 25}[min(rank, 2)])
}

func exchange(ctx context.Context, c *pmi.Client, dir string) {
	// The first kind of key ends in the rank that puts it, and the second does not.
	keys := []string{"first-%d", "%d-second"}
	must(c.Barrier(ctx))
	for _, key := range keys {
		must(c.Put(ctx, fmt.Sprintf(key, c.Rank()), valueOf(c.Rank())))
		must(c.Barrier(ctx))
	}
	// The last rank reads only when all the others have finalized and left.
	last := c.Size() - 1
	for rank := 0; c.Rank() == last && rank < last; rank++ {
		awaitExit(ctx, filepath.Join(dir, strconv.Itoa(rank)))
	}
	for _, key := range keys {
		for rank := range c.Size() {
			got, err := c.Get(ctx, fmt.Sprintf(key, rank))
			if must(err); !bytes.Equal(got, valueOf(rank)) {
				log.Fatalf("a wrong value from rank %d", rank)
			}
		}
	}
	if _, err := c.Get(ctx, "absent-0"); !errors.Is(err, pmi.ErrNotFound) {
		log.Fatalf("for an absent key: %v", err)
	}
	must(c.Finalize(ctx))
	host, err := os.Hostname()
	must(err)
	fmt.Printf("rank %d of %d on %s\n", c.Rank(), c.Size(), host)
	must(os.Symlink(fmt.Sprint("/proc/", os.Getpid()), filepath.Join(dir, strconv.Itoa(c.Rank()))))
}

// awaitExit waits for a link to a process that has exited.
func awaitExit(ctx context.Context, link string) {
	for ; ; time.Sleep(10 * time.Millisecond) {
		must(ctx.Err())
		if _, err := os.Lstat(link); err == nil {
			if _, err := os.Stat(link + "/exe"); err != nil {
				return
			}
		}
	}
}

func abort(ctx context.Context, c *pmi.Client, stay bool) {
	must(c.Barrier(ctx))
	if c.Rank() == c.Size()-1 {
		_ = c.Abort(ctx, 42) // the launcher may be gone before it answers
		if !stay {
			os.Exit(42)
		}
	}
	select {
	case <-c.Aborted():
		_, status := c.AbortStatus()
		os.Exit(status)
	case <-ctx.Done():
		log.Fatal("outlived the abort")
	}
}
