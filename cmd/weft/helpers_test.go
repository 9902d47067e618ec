package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/comm"
	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/waits"
	"github.com/weft-fabric/weft/pmi"
	"github.com/weft-fabric/weft/prov/sockets"
)

// helpers are small programs that the test binary can be, by its first argument.
var helpers = map[string]func(args []string) error{
	"test-exchange": exchangeValues,
	"test-abort":    abortOnRankOne,
	"test-signals":  printSignals,
	"test-loopback": execWithLoopback,
	"test-one-cpu":  execOnOneCPU,
	"test-escape":   escape,
	"test-leave":    leaveEarly,
	"test-steps":    takeSteps,
	"test-host":     execAsHost,
}

func exchangeValues([]string) error {
	ctx := context.Background()
	c, err := pmi.Connect(ctx)
	if err != nil {
		return err
	}
	value := func(rank int) []byte { return slices.Repeat([]byte{byte(rank), 0, ' ', '\n', '='}, 700) }
	if err := errors.Join(c.Put(ctx, fmt.Sprint("k", c.Rank()), value(c.Rank())), c.Barrier(ctx)); err != nil {
		return err
	}
	for rank := range c.Size() {
		if got, err := c.Get(ctx, fmt.Sprint("k", rank)); err != nil || !slices.Equal(got, value(rank)) {
			return errors.Join(fmt.Errorf("wrong value from rank %d", rank), err)
		}
	}
	if _, err := c.Get(ctx, "absent"); !errors.Is(err, pmi.ErrNotFound) {
		return errors.Join(errors.New("an absent key was not reported"), err)
	}
	if err := c.Finalize(ctx); err != nil {
		return err
	}
	return printf("rank %d of %d\n", c.Rank(), c.Size())
}

func abortOnRankOne([]string) error {
	ctx := context.Background()
	c, err := pmi.Connect(ctx)
	if err != nil {
		return err
	}
	if c.Rank() == 1 {
		return c.Abort(ctx, 42)
	}
	return c.Barrier(ctx)
}

// takeSteps joins the job, and does what each argument says.
func takeSteps(steps []string) error {
	ctx := context.Background()
	c, err := pmi.Connect(ctx)
	for _, step := range steps {
		if err != nil {
			break
		}
		verb, text, _ := strings.Cut(step, "=")
		number, _ := strconv.Atoi(text)
		switch verb {
		case "barrier":
			err = c.Barrier(ctx)
		case "put":
			err = c.Put(ctx, text, nil)
		case "finalize":
			err = c.Finalize(ctx)
		case "abort":
			err = c.Abort(ctx, number)
		case "sleep":
			time.Sleep(time.Duration(number) * time.Millisecond)
		case "touch":
			err = os.WriteFile(text, nil, 0o600)
		case "await":
			for _, err := os.Stat(text); err != nil; _, err = os.Stat(text) {
				time.Sleep(5 * time.Millisecond)
			}
		case "report": // when asked, that it waits for a rank
			asked := make(chan os.Signal, 1)
			signal.Notify(asked, unix.SIGUSR1)
			fmt.Println("waiting")
			<-asked
			report, _ := json.Marshal(waits.Report{Rank: c.Rank(), Calls: []string{strings.Repeat("Recv", 500)}, Waits: []waits.Wait{{Ranks: []int{number}}}})
			err = c.Put(ctx, waits.Key(c.Rank(), 0), report)
		case "panic":
			panic(text)
		case "say":
			fmt.Fprintln(os.Stderr, text)
		case "kill":
			err = unix.Kill(os.Getpid(), unix.SIGKILL)
		case "exit":
			os.Exit(number)
		default:
			err = fmt.Errorf("unknown step %q", step)
		}
	}
	return err
}

// leaveEarly has rank 2 leave before any contact, in the way that args[0] names. Rank 0
// then waits for any rank. Rank 1 sends only if nothing is amiss.
func leaveEarly(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	world, err := comm.Join(ctx)
	if err != nil {
		return err
	}
	switch how := args[0]; {
	case how == "all":
		err := comm.Barrier(ctx, world)
		time.Sleep(time.Duration(world.Rank()) * 100 * time.Millisecond)
		return err
	case world.Rank() == 0:
		time.Sleep(200 * time.Millisecond)
		_, err = comm.Recv[byte](ctx, world, nil, comm.AnyRank, 0)
	case world.Rank() == 1 && how == "close":
		time.Sleep(400 * time.Millisecond)
		err = comm.Send[byte](ctx, world, nil, 0, 0)
	case world.Rank() == 1:
		_, _ = comm.Recv[byte](ctx, world, nil, 0, 0)
	case how == "exit":
		return nil
	}
	return errors.Join(err, world.Close())
}

// printSignals names each signal that it gets, and exits after the one given.
func printSignals(args []string) error {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGUSR1)
	fmt.Println(os.Getpid())
	for s := range signals {
		name := unix.SignalName(s.(syscall.Signal))
		if fmt.Println(name); slices.Contains(args, name) {
			break
		}
	}
	return nil
}

// escape leaves its session, writes its id to a file and lingers.
func escape(args []string) error {
	if _, err := unix.Setsid(); err != nil {
		return err
	}
	if err := os.WriteFile(args[0], []byte(strconv.Itoa(os.Getpid())+"\n"), 0o600); err != nil {
		return err
	}
	time.Sleep(5 * time.Minute)
	return nil
}

func execWithLoopback(args []string) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	request, _ := unix.NewIfreq("lo")
	request.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request); err != nil || len(args) == 0 {
		return err
	}
	return unix.Exec(args[0], args, os.Environ())
}

// execAsHost gives its new namespaces their /proc, hides the folder args[0] from them, and runs the rest.
func execAsHost(args []string) error {
	if err := errors.Join(unix.Mount("", "/proc", "proc", 0, ""), unix.Mount("", args[0], "tmpfs", 0, "")); err != nil {
		return err
	}
	return unix.Exec(args[1], args[1:], nil)
}

// execOnOneCPU runs a command of weft, or a program that is given by its whole path.
func execOnOneCPU(args []string) error {
	runtime.LockOSThread()
	if err := pin(0); err != nil {
		return err
	}
	if !filepath.IsAbs(args[0]) {
		args = append([]string{self}, args...)
	}
	return unix.Exec(args[0], args, os.Environ())
}

// withFaulty, in the environment, adds a provider that looks fine and cannot open.
const withFaulty = "TEST_FAULTY_PROVIDER"

var errFaulty = errors.New("out of order")

type faulty struct{ fabric.Provider }

func (faulty) Name() string                                    { return "faulty" }
func (faulty) Open(fabric.DomainConfig) (fabric.Domain, error) { return nil, errFaulty }

func init() {
	if os.Getenv(withFaulty) != "" {
		fabric.Register(faulty{sockets.Provider()})
	}
}
