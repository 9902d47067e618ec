package comm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/pmiserver"
	"github.com/weft-fabric/weft/pmi"
)

func TestJobOfOne(t *testing.T) {
	ctx := patient(t)
	world, err := Config{Provider: "sockets"}.Join(ctx)
	require.NoError(t, err)
	require.Equal(t, []int{0, 1}, []int{world.Rank(), world.Size()})
	require.Equal(t, "sockets", world.Provider())

	got := []int{0}
	r, err := StartRecv(world, got, AnyRank, AnyTag)
	require.NoError(t, err)
	require.False(t, r.Done())
	require.NoError(t, Send(ctx, world, []int{7}, 0, 0))
	require.NoError(t, WaitAll(ctx, r))
	require.NoError(t, Allreduce(ctx, world, got, got, Sum))
	require.Equal(t, 7, got[0])

	require.NoError(t, world.Close())
	require.NoError(t, world.Close())
	require.ErrorIs(t, Barrier(ctx, world), fabric.ErrClosed)
	require.ErrorIs(t, Send(ctx, world, got, 0, 0), fabric.ErrClosed)
}

func TestForeignLauncherIsAnError(t *testing.T) {
	for variable, says := range map[string]string{"OMPI_COMM_WORLD_SIZE": "Open MPI", "PMIX_RANK": "PMIx", "SLURM_STEP_NUM_TASKS": "--mpi=pmi2"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "4")
			_, err := Join(patient(t))
			require.ErrorIs(t, err, pmi.ErrUnsupportedLauncher)
			require.ErrorContains(t, err, says)
		})
	}
}

func TestUnknownProvider(t *testing.T) {
	for _, err := range launch(t, Config{Provider: "pigeon"}, 2, nil) {
		require.ErrorIs(t, err, fabric.ErrNoProvider)
	}
}

func TestJoinEndsWithoutTheOthers(t *testing.T) {
	for _, want := range []error{pmi.ErrLauncherLost, context.Canceled} {
		ctx, cancel := context.WithCancel(patient(t))
		launcher, process := serve(t, pmiserver.New("test", 2), 0)
		place(t, process, 0, 2)
		client, err := pmi.Connect(ctx)
		require.NoError(t, err)
		result := make(chan error)
		go func() {
			_, err := Config{}.join(ctx, client, runner{})
			result <- err
		}()
		if errors.Is(want, context.Canceled) {
			cancel()
		} else {
			require.NoError(t, launcher.Close())
		}
		require.ErrorIs(t, <-result, want)
		cancel()
	}
}

const (
	roleVariable = "COMM_TEST_ROLE"
	victim       = 2
)

// play is a rank in a process of its own. All loop until the victim is killed.
func play(role string) int {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	world, err := Join(ctx)
	buf := make([]float64, 1<<15)
	for round := 0; err == nil; round++ {
		if world.Rank() == victim && round == 5 {
			_ = unix.Kill(os.Getpid(), unix.SIGKILL)
		}
		switch left, right := (world.Rank()+world.Size()-1)%world.Size(), (world.Rank()+1)%world.Size(); role {
		case "barrier":
			err = Barrier(ctx, world)
		case "small":
			err = Allreduce(ctx, world, buf[:1], buf[:1], Sum)
		case "large":
			err = Allreduce(ctx, world, buf, buf, Sum)
		case "any": // rank 0 waits for any rank, and all but the victim wait for rank 0
			if world.Rank() != victim {
				_, err = Recv(ctx, world, buf, min(world.Rank()-1, 0), 0)
				if err == nil {
					err = Send(ctx, world, buf[:1], victim, 0)
				}
			} else if err = Send(ctx, world, buf[:1], 0, 0); err == nil {
				_, err = Recv(ctx, world, buf, 0, 0)
			}
		case "silent": // the same, but the victim only receives
			err = feedTheVictim(ctx, world, buf)
		case "ring":
			if err = Send(ctx, world, buf[:1], right, 0); err == nil {
				_, err = Recv(ctx, world, buf, left, 0)
			}
		}
	}
	fmt.Printf("revoked=%v lost=%v: %v\n", errors.Is(err, ErrRevoked), errors.Is(err, fabric.ErrPeerLost), err)
	// Staying alive leaves revocation as the only way for the others to learn.
	_, _ = os.Stdin.Read(make([]byte, 1))
	return 0
}

// feedTheVictim is one round on the victim, and all five on rank 0.
func feedTheVictim(ctx context.Context, world *Comm, buf []float64) error {
	if world.Rank() > 0 {
		_, err := Recv(ctx, world, buf, 0, 0)
		return err
	}
	r, err := StartRecv[byte](world, nil, AnyRank, 0)
	// The large ones need the victim's progress. The last does not see it die.
	for _, n := range []int{len(buf), len(buf), len(buf), len(buf), 1} {
		err = errors.Join(err, Send(ctx, world, buf[:n], victim, 0))
	}
	return errors.Join(err, WaitAll(ctx, r))
}

// The launcher here ends nobody, as srun does not by default.
func TestAProcessIsKilled(t *testing.T) {
	const size = 5
	for _, provider := range []string{"sockets", "auto"} {
		for _, role := range []string{"barrier", "small", "large", "ring", "any", "silent"} {
			t.Run(provider+"/"+role, func(t *testing.T) {
				server := pmiserver.New("test", size)
				var reports []func() string
				for rank := range size {
					reports = append(reports, spawn(t, server, rank, "PMI_SIZE="+strconv.Itoa(size), roleVariable+"="+role, "WEFT_PROVIDER="+provider))
				}
				for rank, report := range reports {
					if text := report(); rank != victim {
						require.True(t, strings.HasPrefix(text, "revoked=true lost=true"), "rank %d: %s", rank, text)
					}
				}
			})
		}
	}
}

// spawn starts a rank, and returns a function that waits for its line of output.
func spawn(t *testing.T, server *pmiserver.Server, rank int, env ...string) func() string {
	_, process := serve(t, server, rank)
	cmd := exec.CommandContext(patient(t), os.Args[0])
	cmd.Env = append(append(os.Environ(), env...), "PMI_FD=3", "PMI_RANK="+strconv.Itoa(rank), "GORACE=atexit_sleep_ms=0")
	cmd.ExtraFiles, cmd.Stderr = []*os.File{process}, os.Stderr
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = in.Close(), cmd.Wait() })
	return func() string {
		line := make([]byte, 4096)
		n, _ := out.Read(line)
		return string(bytes.TrimSpace(line[:n]))
	}
}
