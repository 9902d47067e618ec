package comm

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-fabric/weft/fabric"
)

const large = 1 << 20

func expectText(got error, want string) error {
	if got == nil || !strings.Contains(got.Error(), want) {
		return fmt.Errorf("got error %q; want one with %q", fmt.Sprint(got), want)
	}
	return nil
}

func TestTheLingerTime(t *testing.T) {
	_, world := alone(t, Config{})
	require.Equal(t, forever, world.job.linger)
	t.Setenv("WEFT_LINGER", "100ms")
	closed := make(chan struct{})
	errs := launch(t, Config{CQ: unlocked}, 2, func(_ context.Context, c *Comm) error {
		if c.Rank() == 1 {
			<-closed
			return nil
		}
		defer close(closed)
		_, err := StartSend(c, []int{1}, 1, 0)
		return errors.Join(err, expectError(c.Close(), fabric.ErrUndelivered))
	})
	require.NoError(t, errors.Join(errs...))
}

// Each slow rank is needed for something else: a link, a receive, an opening message.
func TestTheWorldWaitsForSlowRanks(t *testing.T) {
	const pause = 5500 * time.Millisecond // above every default linger time
	errs := launch(t, Config{Provider: "sockets", CQ: unlocked}, 8, func(ctx context.Context, world *Comm) error {
		pair := world.Rank() / 2
		c, err := world.Split(ctx, pair, 0)
		if err != nil {
			return err
		}
		buf := make([]byte, []int{16000, 1, large, 1}[pair])
		if c.Rank() == 1 {
			// Its pause begins after the other's Close has.
			for start := time.Now(); pair == 2 && err == nil && time.Since(start) < lookInterval; {
				err = c.ep.Progress()
			}
			time.Sleep(pause)
		}
		for i := 0; i < []int{14, 100, 1, 1}[pair] && err == nil; i++ {
			switch {
			case pair == 3:
				err = Broadcast(ctx, c, buf, 0)
			case c.Rank() == 1:
				_, err = Recv(ctx, c, buf, 0, 0)
			case pair == 0:
				err = Send(ctx, c, buf, 1, 0)
			default:
				_, err = StartSend(c, buf, 1, 0)
			}
		}
		return err
	})
	require.NoError(t, errors.Join(errs...))
}

func TestCloseReportsSendsThatNobodyTakes(t *testing.T) {
	errs := launch(t, Config{}, 5, func(ctx context.Context, c *Comm) error {
		if c.Rank() == 4 { // it waits for the Close of its sender
			_, err := Recv[byte](ctx, c, nil, 3, 1)
			return expectText(err, "left")
		}
		to := []int{1, 0, 2, 4}[c.Rank()]
		_, err := StartSend(c, make([]byte, large), to, 7)
		dropped := c.Close()
		return errors.Join(err, expectError(dropped, fabric.ErrUndelivered), expectText(dropped, fmt.Sprintf("to rank %d with tag 7", to)))
	})
	require.NoError(t, errors.Join(errs...))
}

func TestCloseDoesNotRepeatARevocation(t *testing.T) {
	for _, told := range []bool{false, true} {
		ctx := patient(t)
		world, err := Join(ctx)
		require.NoError(t, err)
		_, err = StartSend(world, make([]byte, large), 0, 0)
		require.NoError(t, err)
		world.group.Revoke(nil) // as another rank's notice would
		if told {
			require.ErrorIs(t, Barrier(ctx, world), ErrRevoked)
			require.NoError(t, world.Close())
		} else {
			require.ErrorIs(t, world.Close(), fabric.ErrUndelivered)
		}
	}
}

func TestClosingAnotherCommunicatorWaitsForNobody(t *testing.T) {
	closed := make(chan struct{})
	errs := launch(t, Config{CQ: unlocked}, 2, func(ctx context.Context, world *Comm) error {
		c, err := world.Split(ctx, 0, 0)
		if err != nil {
			return err
		}
		if c.Rank() == 1 {
			<-closed
			_ = Broadcast(ctx, c, []int{1}, 1) // it may or may not see the disagreement yet
			_ = world.Close()
			return nil
		}
		err = errors.Join(Broadcast(ctx, c, []int{1}, 0), c.Close())
		close(closed)
		return errors.Join(err, expectError(world.Close(), ErrMismatch))
	})
	require.NoError(t, errors.Join(errs...))
}

// Ranks 3 and 6 of 8 have no link after Split, and neither is next to the other.
func TestARankThatClosedACommunicatorHasLeft(t *testing.T) {
	calls := map[string]func(context.Context, *Comm) error{
		"receive": func(ctx context.Context, c *Comm) error {
			_, err := Recv[byte](ctx, c, nil, 0, 1)
			return err
		},
		"receive from any": func(ctx context.Context, c *Comm) error {
			_, err := Recv[byte](ctx, c, nil, AnyRank, 1)
			return err
		},
		"large send": func(ctx context.Context, c *Comm) error { return Send(ctx, c, make([]byte, large), 0, 0) },
		"barrier":    Barrier,
	}
	for name, call := range calls {
		for _, sendsFirst := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/sends first ", sendsFirst), func(t *testing.T) {
				everywhere(t, 8, func(ctx context.Context, world *Comm) error {
					// Rank 7 comes between the two in the ring of the communicator.
					c, err := world.Split(ctx, []int{-1, -1, -1, 0, -1, -1, 0, 0}[world.Rank()], []int{3: 0, 6: 2, 7: 1}[world.Rank()])
					if err != nil {
						return err
					}
					if world.Rank() == 3 && sendsFirst {
						err = Send[byte](ctx, c, nil, 2, 0)
					} else if world.Rank() == 6 && sendsFirst {
						_, err = Recv[byte](ctx, c, nil, 0, 0)
					}
					if world.Rank() != 6 {
						err = errors.Join(err, c.Close())
					}
					sum := []int{0}
					err = errors.Join(err, Allreduce(ctx, world, sum, sum, Sum))
					if world.Rank() == 6 {
						failure := call(ctx, c)
						err = errors.Join(err, expectError(failure, fabric.ErrPeerLost), expectText(failure, "left"))
					}
					return errors.Join(err, Allreduce(ctx, world, sum, sum, Sum))
				})
			})
		}
	}
}

func TestLeavingACommunicatorDisturbsNobody(t *testing.T) {
	const messages = 50
	for _, cfg := range []Config{{}, {Provider: "sockets"}, {Provider: "released"}} {
		errs := launch(t, cfg, 3, func(ctx context.Context, world *Comm) error {
			c, err := world.Split(ctx, 0, 0)
			if err != nil {
				return err
			}
			buf := make([]byte, 1000)
			for i := 0; i < messages && c.Rank() == 1; i++ {
				err = errors.Join(err, Send(ctx, c, buf, 0, 0))
			}
			switch c.Rank() {
			case 1:
				return errors.Join(err, c.Close(), Barrier(ctx, world))
			case 2:
				_, err = Recv(ctx, c, buf, 0, 0)
				return errors.Join(err, Send(ctx, c, buf, 0, 0), Barrier(ctx, world))
			}
			for err == nil && c.whyGone(c.partner(1)) == nil {
				err = errors.Join(c.ep.Progress(), ctx.Err())
			}
			err = errors.Join(err, Send(ctx, c, buf, 1, 0))
			for i := range messages + 1 {
				if i == messages {
					err = errors.Join(err, Send(ctx, c, buf, 2, 0))
				}
				_, recvErr := Recv(ctx, c, buf, []int{AnyRank, 1}[i%2], 0)
				err = errors.Join(err, recvErr)
			}
			return errors.Join(err, Barrier(ctx, world))
		})
		require.NoError(t, errors.Join(errs...), cfg.Provider)
	}
}

func TestARankThatIsGoneBeforeFirstContact(t *testing.T) {
	for _, withLauncher := range []bool{true, false} {
		for _, dies := range []bool{false, true} {
			gone := make(chan struct{})
			errs := launch(t, Config{}, 3, func(ctx context.Context, c *Comm) error {
				if !withLauncher {
					c.job.fates.probe.Do(func() {})
				}
				switch c.Rank() {
				case 1:
					_, err := Recv[byte](ctx, c, nil, 0, 0)
					if dies {
						return expectError(err, ErrRevoked)
					}
					return errors.Join(err, Send[byte](ctx, c, nil, 0, 0))
				case 2:
					defer close(gone)
					if dies {
						c.closed.Store(true)
						c.job.reporter.stop()
						return c.job.domain.Close()
					}
					return c.Close()
				}
				<-gone
				r, err := StartRecv[byte](c, nil, AnyRank, 0)
				if dies {
					return errors.Join(err, expectText(WaitAll(ctx, r), "rank 2 died"))
				}
				for err == nil && c.whyGone(c.partner(2)) == nil {
					err = errors.Join(c.ep.Progress(), ctx.Err())
				}
				return errors.Join(err, Send[byte](ctx, c, nil, 1, 0), WaitAll(ctx, r))
			})
			require.NoError(t, errors.Join(errs...), "word left with the launcher: %v, dies: %v", withLauncher, dies)
		}
	}
}
