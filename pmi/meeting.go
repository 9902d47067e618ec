package pmi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/hostlist"
	"github.com/weft-fabric/weft/internal/rendezvous"
)

// The waits of a rendezvous, unless WEFT_JOIN_TIMEOUT is set.
const (
	defaultJoinTimeout = 5 * time.Minute
	defaultKeyWait     = 20 * time.Second
)

// A job that was given no port of its own takes one of a few in this range, which is
// below the ports that Linux hands out and those of Kubernetes' nodes.
const (
	firstPort  = 20000
	portRange  = 9000
	spareTries = 3
)

// A meeting is a placement with no launcher.
type meeting struct {
	rendezvous.Config
	fault error // keeps this process from joining, and is worth telling to the others
}

// findMeeting reads weft's own variables, and takes what they leave out from those of
// torchrun and Kubeflow, Kubernetes, or Slurm.
func findMeeting(v variables) (placement, error) {
	rankName, sizeName := meetingVariables(v)
	if rankName == "" && sizeName == "" && !v.has(string(env.Rendezvous)) {
		return nil, ErrNoLauncher
	}
	m := meeting{Config: rendezvous.Config{Key: v(string(env.JobKey)), Rank: -1}}
	errPlace, errAddress := m.readPlace(v, rankName, sizeName), m.readAddress(v, rankName)
	switch {
	case m.Size == 1 && (errPlace == nil || rankName != string(env.Rank) && sizeName == string(env.Size)):
		return nil, ErrNoLauncher
	case errAddress != nil && rankName == "SLURM_PROCID" && !v.has(rankName):
		return nil, fmt.Errorf("%w: srun started %d tasks, and SLURM_PROCID is not set; add --mpi=pmi2", ErrUnsupportedLauncher, m.Size)
	case errAddress != nil:
		return nil, connectError(m.Rank, cmp.Or(errPlace, errAddress))
	}
	m.fault = errPlace
	return m, nil
}

// meetingVariables names those that hold the rank and the size. Either may be "".
func meetingVariables(v variables) (rank, size string) {
	// RANK and WORLD_SIZE are common words, so neither counts alone.
	torch := v.has("RANK") && (v.has("WORLD_SIZE") || v.has("MASTER_ADDR") && v.above("RANK", 0))
	if v.is("WORLD_SIZE", 1) && !v.has("TORCHELASTIC_RUN_ID") && v.above(stepTasks, 1) {
		torch = false // they were set before srun
	}
	ours := v.has(string(env.Size)) || v.has(string(env.Rendezvous))
	switch {
	case v.has(string(env.Rank)):
		rank = string(env.Rank)
	case torch:
		rank, size = "RANK", "WORLD_SIZE"
	case v.has(stepTasks):
		rank, size = "SLURM_PROCID", stepTasks
	case v.has("JOB_COMPLETION_INDEX") && (ours || v.has("WORLD_SIZE") || !v.is("JOB_COMPLETION_INDEX", 0)):
		rank = "JOB_COMPLETION_INDEX"
	case v.has("RANK") && ours:
		rank = "RANK"
	case v.has("MASTER_ADDR") && v.above("WORLD_SIZE", 1):
		size = "WORLD_SIZE"
	}
	switch {
	case v.has(string(env.Size)):
		size = string(env.Size)
	case size != "" || rank == "":
	case v.has("WORLD_SIZE"):
		size = "WORLD_SIZE"
	case v.above(stepTasks, 1):
		size = stepTasks
	}
	return rank, size
}

// readPlace sets as much of the rank and the size as is right.
func (m *meeting) readPlace(v variables, rankName, sizeName string) error {
	rank, errRank := v.number(rankName, 0)
	if rankName == "" {
		errRank = errors.New("the variables show a job of several, and no rank: set WEFT_RANK, or WEFT_SIZE=1 to run alone")
	} else if errRank == nil {
		m.Rank = rank
	}
	size, errSize := v.number(sizeName, 1)
	switch {
	case sizeName == "" && rankName == "":
	case sizeName == "" || !v.has(sizeName):
		return fmt.Errorf("%s is set, and the size of the job is not: set WEFT_SIZE, to 1 if each process runs alone", rankName)
	case errSize != nil:
		return errSize
	case size > rendezvous.MaxSize:
		return fmt.Errorf("%s=%d: want at most %d", sizeName, size, rendezvous.MaxSize)
	}
	m.Size = size
	if size == 1 && !v.has(rankName) {
		return nil
	} else if errRank == nil && rank >= size {
		return fmt.Errorf("%s=%d: want less than %s, which is %d; ranks start at 0", rankName, rank, sizeName, size)
	}
	return errRank
}

func (m *meeting) readAddress(v variables, rankName string) (err error) {
	switch given := v(string(env.Rendezvous)); {
	case given != "":
		host, port, _ := net.SplitHostPort(strings.TrimPrefix(given, "tcp://"))
		number, ok := parsePort(port)
		m.Host, m.Ports = host, []int{number}
		if !ok || !isHost(host) {
			return fmt.Errorf("%s=%q: want the host of rank 0 and a port, such as node1:7000 or [fd00::1]:7000", env.Rendezvous, given)
		}
	case v.has("MASTER_ADDR") && (rankName != "SLURM_PROCID" || !v.has("SLURM_STEP_NODELIST")):
		if m.Host = strings.Trim(v("MASTER_ADDR"), "[]"); !isHost(m.Host) {
			return fmt.Errorf("MASTER_ADDR=%q: want the name or address of a host", v("MASTER_ADDR"))
		}
		port, ok := parsePort(cmp.Or(v("MASTER_PORT"), "29500"))
		if !ok {
			return fmt.Errorf("MASTER_PORT=%q: want a number from 1 to 65535", v("MASTER_PORT"))
		}
		m.Job = fmt.Sprint("torch ", port)
		// torchrun's own store may hold the port. It says so only in its later versions.
		m.Ports = derivedPorts(m.Job, spareTries)
		if !strings.EqualFold(v("TORCHELASTIC_USE_AGENT_STORE"), "true") {
			m.Ports = append([]int{port}, m.Ports...)
		}
	case v.has("SLURM_STEP_NODELIST"):
		if m.Host, err = hostlist.First(v("SLURM_STEP_NODELIST")); err != nil {
			return fmt.Errorf("SLURM_STEP_NODELIST: %w", err)
		}
		m.Job = "slurm " + v("SLURM_JOB_ID") + "." + v("SLURM_STEP_ID")
		m.Ports = derivedPorts(m.Job, 1+spareTries)
	default:
		return fmt.Errorf("the job has %d ranks, and no variable says where they meet: set %s to the host of rank 0 and a port", m.Size, env.Rendezvous)
	}
	return nil
}

func parsePort(text string) (int, bool) {
	n, err := strconv.ParseUint(text, 10, 16)
	return int(n), err == nil && n > 0
}

func isHost(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil || text != "" && !strings.ContainsAny(text, ":/\"' \t\r\n")
}

// derivedPorts are the same for every rank, and seldom those of another job.
func derivedPorts(job string, n int) (ports []int) {
	start := int(crc32.ChecksumIEEE([]byte(job)) % portRange)
	for i := range n {
		ports = append(ports, firstPort+(start+i)%portRange)
	}
	return ports
}

func (m meeting) connect(ctx context.Context) (*Client, error) {
	timeout, err := joinTimeout()
	if err = cmp.Or(m.fault, err); err != nil {
		why := err
		if m.Rank >= 0 {
			why = fmt.Errorf("rank %d: %w", m.Rank, err)
		}
		rendezvous.Withdraw(ctx, m.Config, why)
		return nil, connectError(m.Rank, err)
	}
	m.Timeout = timeout
	if timeout == 0 {
		m.Timeout, m.KeyWait = defaultJoinTimeout, defaultKeyWait
	}
	m.Warn = func(text string) { fmt.Fprintln(os.Stderr, "weft: warning:", text) }
	joined, err := rendezvous.Join(ctx, m.Config)
	if err != nil {
		return nil, connectError(m.Rank, fmt.Errorf("rendezvous at %s: %w", net.JoinHostPort(m.Host, strconv.Itoa(m.Ports[0])), err))
	}
	c := newClient(newBatcher(joined), m.Rank, m.Size)
	c.aborts = joined
	return c, nil
}
