package pmi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/pmix"
)

// A placement is what the environment says of a process's job.
type placement interface {
	connect(context.Context) (*Client, error)
}

// variables looks up the environment, without the white space around a value.
type variables func(name string) string

func (v variables) has(name string) bool { return v(name) != "" }

// is and above are false for a variable that is not set, or is no number.
func (v variables) is(name string, n int) bool {
	got, err := v.number(name, 0)
	return err == nil && got == n
}

func (v variables) above(name string, n int) bool {
	_, err := v.number(name, n+1)
	return err == nil
}

func (v variables) number(name string, least int) (int, error) {
	n, err := strconv.ParseInt(v(name), 10, 32)
	if err != nil || int(n) < least {
		return 0, fmt.Errorf("%s=%q: want a whole number, %d or more", name, v(name), least)
	}
	return int(n), nil
}

// stepTasks is set only in a step. A batch script has SLURM_NTASKS too, and is one process.
const stepTasks = "SLURM_STEP_NUM_TASKS"

// findPlacement looks for the launcher that is nearest to this process. Launchers nest,
// and the variables of the outer ones are still there.
func findPlacement(lookup func(string) string) (placement, error) {
	v := variables(func(name string) string { return strings.TrimSpace(lookup(name)) })
	byHand := v.has(string(env.Rank)) || v.is(string(env.Size), 1)
	torchrun := v.has("TORCHELASTIC_RUN_ID") && v.has("RANK")
	// A launcher's only process may be a shell or a script, which starts a job of its own.
	severalInside := v.has(string(env.Rank)) && v.above(string(env.Size), 1) || v.has("RANK") && v.above("WORLD_SIZE", 1)

	if v.has("PMI_FD") {
		// torchrun and mpirun close the descriptor that they were given.
		fd, _ := v.number("PMI_FD", 0)
		_, open := isSocket(fd)
		replaced := !open && (byHand || torchrun || v.above("OMPI_COMM_WORLD_SIZE", 1) || v.is("PMI_SIZE", 1))
		if !replaced && (!severalInside || !v.is("PMI_SIZE", 1)) {
			return findPMI1(v)
		}
	}
	if byHand || torchrun {
		return findMeeting(v)
	}
	var alone error
	if v.has("PMIX_RANK") || v.has("OMPI_COMM_WORLD_SIZE") {
		p, err := findPMIx(v)
		if !errors.Is(err, ErrNoLauncher) {
			return p, err
		}
		alone = err
	}
	if err := cmp.Or(findForeign(v), alone); err != nil && !severalInside {
		return nil, err
	}
	return findMeeting(v)
}

const remedy = `start the job with "weft run", an mpirun, or "srun --mpi=pmi2", or set WEFT_RENDEZVOUS, WEFT_RANK and WEFT_SIZE`

// foreignLaunchers are known by a variable that each sets in its processes.
var foreignLaunchers = []struct{ variable, name, size string }{
	{"PMI_PORT", "a launcher that serves PMI on a port", "PMI_SIZE"},
	{"MV2_COMM_WORLD_SIZE", "MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_SIZE"},
	{"PALS_RANKID", "Cray PALS", "PMI_SIZE"},
	{"ALPS_APP_PE", "Cray's aprun", "PMI_SIZE"},
	{"PMI_RANK", "a launcher that gave no PMI_FD", "PMI_SIZE"},
	{"PMI_SIZE", "a launcher that gave no PMI_FD", "PMI_SIZE"},
}

// findForeign returns nil if none of them started the process.
func findForeign(v variables) error {
	for _, l := range foreignLaunchers {
		if v.has(l.variable) && v.is(l.size, 1) {
			return ErrNoLauncher
		} else if v.has(l.variable) {
			return fmt.Errorf("%w: %s started this process (%s is set); %s", ErrUnsupportedLauncher, l.name, l.variable, remedy)
		}
	}
	return nil
}

// launched is a placement by a launcher that serves PMI-1 or PMIx.
type launched struct {
	rank int
	// loneStep is for the only task of a Slurm step. That is often a shell, whose first
	// program uses the launcher up.
	loneStep bool
	greet    func(context.Context) (l launcher, size int, err error)
}

func findPMI1(v variables) (placement, error) {
	fd, errFD := v.number("PMI_FD", 0)
	size, errSize := v.number("PMI_SIZE", 1)
	rank, errRank := v.number("PMI_RANK", 0)
	if err := cmp.Or(errFD, errSize, errRank); err != nil {
		return nil, fmt.Errorf("pmi: %w", err)
	} else if rank >= size {
		return nil, fmt.Errorf("pmi: PMI_RANK=%d: want less than PMI_SIZE, which is %d", rank, size)
	}
	return launched{rank, size == 1 && v.is(stepTasks, 1), func(ctx context.Context) (launcher, int, error) {
		l, err := connectPMI1(ctx, fd)
		return l, size, err
	}}, nil
}

func findPMIx(v variables) (placement, error) {
	first := !v.has("PMIX_RANK") || v.is("PMIX_RANK", 0)
	// Under mpirun, Slurm's variables count the daemons, or the shell that mpirun was typed in.
	size, slurms := "OMPI_COMM_WORLD_SIZE", strings.HasPrefix(v("PMIX_NAMESPACE"), "slurm.pmix.")
	server, err := pmix.Find(v)
	if slurms || err != nil && !v.has(size) {
		size = stepTasks
	}
	switch {
	case first && v.is(size, 1):
		return nil, ErrNoLauncher
	case !v.has("PMIX_RANK"):
		return nil, fmt.Errorf("%w: Open MPI's mpirun started this process (OMPI_COMM_WORLD_SIZE is set), and gave no PMIX_RANK; %s", ErrUnsupportedLauncher, remedy)
	case errors.Is(err, ErrUnsupportedLauncher):
		return nil, fmt.Errorf("%w; %s", err, remedy)
	case err != nil:
		return nil, err
	}
	return launched{server.Rank(), first && v.is(stepTasks, 1) && !v.has(size), func(ctx context.Context) (launcher, int, error) {
		c, err := pmix.Connect(ctx, server)
		if err != nil {
			return nil, 0, err
		}
		return newBatcher(c), c.Size(), nil
	}}, nil
}

func (p launched) connect(ctx context.Context) (*Client, error) {
	l, size, err := p.greet(ctx)
	if p.loneStep && errors.Is(err, ErrLauncherLost) {
		return nil, ErrNoLauncher
	} else if err != nil {
		return nil, connectError(p.rank, err)
	}
	c := newClient(l, p.rank, size)
	if c.joinTimeout, err = joinTimeout(); err != nil {
		_ = c.Abort(ctx, 1) // the error that matters is the variable's
		_ = c.Close()
		return nil, connectError(p.rank, err)
	}
	return c, nil
}

// joinTimeout returns 0 if the variable is not set.
func joinTimeout() (d time.Duration, err error) {
	err = env.Fill(&d, env.JoinTimeout, "a time such as 10m", env.ParseDuration)
	return d, err
}

func connectError(rank int, err error) error {
	if rank < 0 {
		return wrap("connect", err)
	}
	return wrap(fmt.Sprint("connect as rank ", rank), err)
}
