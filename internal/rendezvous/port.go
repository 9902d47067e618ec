package rendezvous

import (
	"container/list"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"
)

const (
	// handshakeTime is how long a connection may take to prove the key. A rank dials again.
	handshakeTime = 10 * time.Second
	// spareCallers is how many connections may be unproved, beyond one for each rank that
	// has yet to come. The oldest makes way, so silent ones keep nobody out.
	spareCallers = 64
	// spareDescriptors is what rank 0 needs besides those of the ranks, at the least.
	spareDescriptors = 16
)

// listen takes the first of the ports that is free.
func listen(host string, ports []int) (l net.Listener, err error) {
	// A name may stand for another address here than elsewhere, as 127.0.1.1 does on
	// Debian. An address that is not ours may be forwarded to us.
	hosts := []string{""}
	if _, err := netip.ParseAddr(host); err == nil || host == "localhost" {
		hosts = []string{host, ""}
	}
	for _, port := range ports {
		for _, host := range hosts {
			if l, err = net.Listen("tcp", net.JoinHostPort(host, strconv.Itoa(port))); err == nil {
				return l, nil
			} else if !errors.Is(err, syscall.EADDRNOTAVAIL) {
				break
			}
		}
	}
	return nil, err
}

func descriptorLimit() uint64 {
	var limit syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // it cannot fail
	return limit.Cur
}

func outOfDescriptors(size int) string {
	return fmt.Sprintf("rank 0 needs a descriptor for each of %d ranks besides its own, and may have %d: raise \"ulimit -n\" there",
		size, descriptorLimit())
}

func (s *server) accept() {
	for {
		conn, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			s.acceptFailed(err)
			continue
		}
		s.mu.Lock()
		for s.callers.Len() >= s.size-len(s.members)+spareCallers {
			s.dropOldestCaller()
		}
		s.answer(conn, handshakeTime)
		s.mu.Unlock()
	}
}

// acceptFailed frees a descriptor if strangers may hold them, and pauses.
func (s *server) acceptFailed(err error) {
	s.mu.Lock()
	if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
		if oldest := s.callers.Front(); oldest == nil && !s.complete {
			s.fail(outOfDescriptors(s.size))
		} else if oldest != nil && time.Since(oldest.Value.(*caller).since) > maxPause {
			s.dropOldestCaller()
		}
	}
	s.mu.Unlock()
	time.Sleep(20 * time.Millisecond)
}

func (s *server) dropOldestCaller() {
	c := s.callers.Remove(s.callers.Front()).(*caller)
	c.dropped = true
	_ = c.Close()
}

// A caller is a connection that has not yet said which rank it is.
type caller struct {
	net.Conn
	since   time.Time
	dropped bool // guarded by the server's lock
}

// answer serves a connection, in the background. The lock is held. A patience of 0 has no end.
func (s *server) answer(conn net.Conn, patience time.Duration) {
	if s.closed {
		_ = conn.Close()
		return
	}
	c := &caller{Conn: conn, since: time.Now()}
	var place *list.Element
	if patience > 0 {
		_ = conn.SetDeadline(time.Now().Add(patience))
		place = s.callers.PushBack(c)
	}
	s.running.Go(func() {
		defer func() { _ = conn.Close() }()
		l, rank, err := challenge(conn, s.key, s.greeting)
		var arrival message
		if err == nil {
			arrival, err = l.receive()
		}
		s.mu.Lock()
		if place != nil {
			s.callers.Remove(place)
		}
		if errors.Is(err, errWrongKey) {
			s.noteWrongKey(rank, conn.RemoteAddr())
		}
		if err != nil || c.dropped || s.closed || arrival.kind != kindArrive {
			s.mu.Unlock()
			return
		}
		m := s.admit(l, rank, arrival)
		s.mu.Unlock()
		s.serve(m)
	})
}
