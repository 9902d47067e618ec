package comm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/pmiserver"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/pmi"
	"github.com/weft-fabric/weft/prov/shm"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		os.Exit(play(role))
	}
	if err := os.Setenv("WEFT_INTERFACE", "lo"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

// patience ends a test that hangs. No passing test waits for it.
const patience = 90 * time.Second

var (
	unlocked = fabric.CQConfig{ManualProgress: true, SingleGoroutine: true}
	smallest = fabric.EndpointConfig{SendQueue: 1, RecvQueue: 1, EagerLimit: 1, Window: 1, Depth: 1, Announcements: 1}
	configs  = map[string]Config{
		"default":               {},
		"sockets":               {Provider: "sockets"},
		"unlocked":              {CQ: unlocked},
		"smallest":              {Endpoint: smallest, CQ: fabric.CQConfig{Size: 1}},
		"released":              {Provider: "released"},
		"released and smallest": {Provider: "released", Endpoint: smallest, CQ: fabric.CQConfig{Size: 1}},
	}
)

// released is shared memory with only what the first release offered: no requests.
type released struct{ fabric.Provider }

func init() { fabric.Register(released{testenv.Released(shm.Provider())}) }

func (released) Name() string { return "released" }

func (r released) Probe(cfg fabric.DomainConfig) (fabric.Info, error) {
	info, err := r.Provider.Probe(cfg)
	info.Priority = math.MinInt // never the default
	return info, err
}

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

// serve returns both ends of a rank's socket, and answers on the launcher's.
func serve(t testing.TB, server *pmiserver.Server, rank int) (launcher, process *os.File) {
	return serveThrough(t, server, rank, func(c io.ReadWriter) io.ReadWriter { return c })
}

func serveThrough(t testing.TB, server *pmiserver.Server, rank int, wrap func(io.ReadWriter) io.ReadWriter) (launcher, process *os.File) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	launcher, process = os.NewFile(uintptr(fds[0]), "launcher"), os.NewFile(uintptr(fds[1]), "process")
	var wg sync.WaitGroup
	wg.Go(func() { _ = server.Serve(rank, wrap(launcher)) })
	t.Cleanup(func() {
		server.Leave(rank)
		_, _ = launcher.Close(), process.Close()
		wg.Wait()
	})
	return launcher, process
}

// place sets the environment that a launcher gives to a rank.
func place(t testing.TB, process *os.File, rank, size int) {
	t.Setenv("PMI_FD", strconv.Itoa(int(process.Fd())))
	t.Setenv("PMI_RANK", strconv.Itoa(rank))
	t.Setenv("PMI_SIZE", strconv.Itoa(size))
}

// launch runs a job whose ranks are goroutines, and returns what each said.
func launch(t testing.TB, cfg Config, size int, program func(context.Context, *Comm) error) []error {
	t.Helper()
	ctx, server := patient(t), pmiserver.New("test", size)
	errs := make([]error, size)
	var wg sync.WaitGroup
	for rank := range size {
		_, process := serve(t, server, rank)
		place(t, process, rank, size)
		client, err := pmi.Connect(ctx)
		require.NoError(t, err)
		wg.Go(func() {
			world, err := cfg.join(ctx, client, runner{})
			if err == nil {
				err = program(ctx, world)
				err = errors.Join(err, world.Close())
			}
			if err != nil {
				errs[rank] = fmt.Errorf("on rank %d: %w", rank, err)
			}
		})
	}
	wg.Wait()
	require.NoError(t, ctx.Err(), "somebody hung: %v", errs)
	return errs
}

// everywhere runs a job that must succeed, with each of the configs.
func everywhere(t *testing.T, size int, program func(context.Context, *Comm) error) {
	for name, cfg := range configs {
		t.Run(name, func(t *testing.T) { require.NoError(t, errors.Join(launch(t, cfg, size, program)...)) })
	}
}

func expect[T any](what string, got, want T) error { // any: compared as printed
	if fmt.Sprint(got) != fmt.Sprint(want) {
		return fmt.Errorf("%s is %v; want %v", what, got, want)
	}
	return nil
}

func expectError(got, want error) error {
	if !errors.Is(got, want) {
		return fmt.Errorf("got error %q; want %q", fmt.Sprint(got), want.Error())
	}
	return nil
}

// A checker collects what a rank finds wrong.
type checker struct{ errs []error }

func (k *checker) ok(errs ...error) { k.errs = append(k.errs, errs...) }
func (k *checker) err() error       { return errors.Join(k.errs...) }

func (k *checker) equal(what string, got, want any) { k.ok(expect(what, got, want)) } // any: compared as printed

// fails wants an error of that kind, with all these texts in it.
func (k *checker) fails(got, want error, texts ...string) {
	k.ok(expectError(got, want))
	for _, text := range texts {
		if !strings.Contains(fmt.Sprint(got), text) {
			k.ok(fmt.Errorf("the error %q lacks %q", fmt.Sprint(got), text))
		}
	}
	if got != nil && internals.MatchString(got.Error()) {
		k.ok(fmt.Errorf("the error %q shows a handle, or repeats its prefix", got.Error()))
	}
}

var internals = regexp.MustCompile(`peer \d|weft: .*weft: `)

// checking makes a program of a function that only collects.
func checking(f func(ctx context.Context, c *Comm, k *checker)) func(context.Context, *Comm) error {
	return func(ctx context.Context, c *Comm) error {
		k := new(checker)
		f(ctx, c, k)
		return k.err()
	}
}

func started(r Request, err error) Request {
	if err != nil {
		panic(err)
	}
	return r
}

// brief returns a context for a wait that is meant to time out.
func brief(ctx context.Context) context.Context {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	context.AfterFunc(ctx, cancel)
	return ctx
}
