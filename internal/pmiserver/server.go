// Package pmiserver is the launcher's side of the PMI-1 wire protocol, for the
// ranks of one job.
package pmiserver

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"

	"github.com/weft-fabric/weft/internal/pmiwire"
)

// The limits count C's final NUL, and are those of MPICH and Slurm.
const (
	maxJobName = 256
	maxKey     = 64
	maxValue   = 1024
	// maxStored bounds the keys and values that each rank puts, in bytes.
	maxStored = 4 << 20
	entryCost = 64
)

const success = "rc=0 msg=success"

// An AbortError is a rank's request to end the job.
type AbortError struct {
	Status int
}

func (e *AbortError) Error() string { return fmt.Sprintf("aborted the job with status %d", e.Status) }

// ErrUnfinished reports a rank that greeted the server, and left without finalizing.
var ErrUnfinished = errors.New("left the job without finalizing")

// A StrandedError reports a barrier that can never end.
type StrandedError struct {
	Missing int // a rank that has left
}

func (e *StrandedError) Error() string {
	return fmt.Sprintf("waits at a barrier for rank %d, which has left the job", e.Missing)
}

// A Server holds the values and the barrier of one job.
type Server struct {
	name  string
	size  int
	watch Watcher

	mu      sync.Mutex
	changed sync.Cond // a barrier ended, or a rank left
	values  map[string]string
	joined  map[int]bool // ranks that have spoken
	waiting int          // ranks at the barrier
	epoch   int          // barriers that have ended
	left    int          // the first rank to leave, or -1
}

// New returns the server of a job with this name and number of ranks.
func New(name string, size int) *Server {
	s := &Server{name: name, size: size, values: map[string]string{}, joined: map[int]bool{}, left: -1}
	s.changed.L = &s.mu
	return s
}

// Serve answers one rank until it finalizes, aborts or goes away. It returns nil
// for a rank that finalized, or never spoke. The caller closes conn.
func (s *Server) Serve(rank int, conn io.ReadWriter) error {
	defer s.Leave(rank)
	requests := pmiwire.NewReader(conn)
	stored := 0
	for spoke := false; ; spoke = true {
		m, err := requests.Read()
		if errors.Is(err, pmiwire.ErrTooLong) {
			return fmt.Errorf("broke the PMI protocol: %w", err)
		} else if err != nil && spoke {
			return ErrUnfinished
		} else if err != nil {
			return nil
		}
		if !spoke {
			s.mu.Lock()
			s.joined[rank] = true
			s.mu.Unlock()
		}
		reply, err := s.answer(rank, m, &stored)
		if err != nil {
			return err
		}
		_, err = io.WriteString(conn, "cmd="+reply+"\n")
		if m["cmd"] == "finalize" {
			return nil
		} else if err != nil {
			return ErrUnfinished
		}
	}
}

// Joined reports whether a rank has ever spoken to the server.
func (s *Server) Joined(rank int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.joined[rank]
}

// Leave notes that a rank will come to no further barrier.
func (s *Server) Leave(rank int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.left < 0 {
		s.left = rank
		s.changed.Broadcast()
	}
}

func (s *Server) answer(rank int, m pmiwire.Message, stored *int) (string, error) {
	switch m["cmd"] {
	case "init":
		if m["pmi_version"] != "1" {
			return "response_to_init pmi_version=1 pmi_subversion=1 rc=-1", nil
		}
		return "response_to_init pmi_version=1 pmi_subversion=1 rc=0", nil
	case "get_maxes":
		return fmt.Sprintf("maxes kvsname_max=%d keylen_max=%d vallen_max=%d", maxJobName, maxKey, maxValue), nil
	case "get_appnum":
		return "appnum appnum=0", nil
	case "get_universe_size":
		return "universe_size size=" + strconv.Itoa(s.size), nil
	case "get_my_kvsname":
		return "my_kvsname kvsname=" + s.name, nil
	case "put":
		result := s.put(m, stored)
		if result == success && s.watch != nil {
			*stored -= s.show(rank, m["key"])
		}
		return "put_result " + result, nil
	case "get":
		return "get_result " + s.get(m), nil
	case "barrier_in":
		return "barrier_out", s.barrier()
	case "finalize":
		return "finalize_ack", nil
	case "abort":
		status, err := strconv.Atoi(m["exitcode"])
		if err != nil {
			status = 1
		}
		return "", &AbortError{status}
	}
	return "", fmt.Errorf("broke the PMI protocol: unknown request %.40q", m["cmd"])
}

func (s *Server) put(m pmiwire.Message, stored *int) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	key, value := m["key"], m["value"]
	cost := len(key) + len(value) + entryCost
	switch _, taken := s.values[key]; {
	case m["kvsname"] != s.name:
		return "rc=-1 msg=unknown_kvsname"
	case key == "" || len(key) >= maxKey || len(value) >= maxValue:
		return "rc=-1 msg=bad_key_or_value_length"
	case taken:
		return "rc=-1 msg=duplicate_key"
	case *stored+cost > maxStored:
		return "rc=-1 msg=this_rank_has_put_4_MiB"
	}
	*stored += cost
	s.values[strings.Clone(key)] = strings.Clone(value) // not the whole line
	return success
}

func (s *Server) get(m pmiwire.Message) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	value, ok := s.values[m["key"]]
	if !ok || m["kvsname"] != s.name {
		return "rc=-1 msg=key_not_found value=unknown"
	}
	return success + " value=" + value
}

func (s *Server) barrier() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	epoch := s.epoch
	if s.waiting++; s.waiting == s.size && s.left < 0 {
		s.waiting, s.epoch = 0, epoch+1
		s.changed.Broadcast()
	}
	for s.epoch == epoch {
		if s.left >= 0 {
			return &StrandedError{s.left}
		}
		s.changed.Wait()
	}
	return nil
}
