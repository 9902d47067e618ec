package rendezvous

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"
)

// admit decides on a connection that has proved the key. One that it turns away is a
// member that has left, so that its answer is delivered before it is closed.
func (s *server) admit(l *link, rank int, arrival message) *member {
	m := &member{link: l, rank: rank, left: true}
	s.links[m] = struct{}{}
	if s.isRank(rank) {
		s.came[rank] = true
		delete(s.wrongKey, rank)
		s.announce()
	}
	objection, holder := s.objection(m, arrival), s.members[rank]
	switch {
	case s.complete && (s.ending != nil || s.active < s.size) && (holder == nil || holder.left || s.ending != nil):
		s.tell(m, message{kind: kindLater}) // a script runs its next program, and rank 0 is behind
	case s.complete:
		s.tell(m, failure(objection))
	case objection != "" || s.ending != nil:
		s.fail(objection)
		s.tell(m, *s.ending)
	default:
		_ = l.SetDeadline(time.Time{})
		m.left, s.members[rank] = false, m
		s.active++
		s.tell(m, message{kind: kindSeated})
		if s.complete = len(s.members) == s.size; s.complete {
			for _, m := range s.members {
				s.tell(m, message{kind: kindOK})
			}
		}
		s.watchWrongKeys()
	}
	return m
}

func (s *server) isRank(rank int) bool { return 0 <= rank && rank < s.size }

// objection says why a rank cannot be one of this job, if it cannot.
func (s *server) objection(m *member, arrival message) string {
	switch holder := s.members[m.rank]; {
	case len(arrival.data) > 0:
		return fmt.Sprintf("a process %s cannot join: %.300s", origin(m.RemoteAddr()), printable(arrival.data))
	case arrival.number != s.size || !s.isRank(m.rank):
		return fmt.Sprintf("rank %d, %s, says that the job has %d ranks, and rank 0 says %d", m.rank, origin(m.RemoteAddr()), arrival.number, s.size)
	case holder != nil:
		return fmt.Sprintf("rank %d came twice, %s and %s: give each process a rank of its own", m.rank, origin(holder.RemoteAddr()), origin(m.RemoteAddr()))
	}
	return ""
}

func origin(a net.Addr) string {
	if tcp, ok := a.(*net.TCPAddr); ok {
		return "from " + tcp.IP.String()
	}
	return "as the one that listens"
}

// printable keeps a peer's text from steering a terminal.
func printable(text []byte) string {
	return strings.Map(func(r rune) rune {
		if strconv.IsPrint(r) {
			return r
		}
		return '?'
	}, string(text))
}

// noteWrongKey cannot end the job there and then: the caller may be a stranger, or left
// over from an earlier job, and the true rank on its way.
func (s *server) noteWrongKey(rank int, from net.Addr) {
	if !s.isRank(rank) || rank == 0 || s.came[rank] || s.wrongKey[rank] != "" {
		return
	}
	s.wrongKey[rank] = origin(from)
	if len(s.wrongKey) == 1 {
		s.warn(fmt.Sprintf("refused rank %d, %s: its WEFT_JOB_KEY is not that of rank 0", rank, origin(from)))
	}
	s.watchWrongKeys()
}

// watchWrongKeys shortens the wait, once all who are missing have been refused.
func (s *server) watchWrongKeys() {
	if s.keyWait == 0 || s.keyTimer != nil || s.complete || len(s.wrongKey) == 0 || len(s.came)+len(s.wrongKey) < s.size {
		return
	}
	s.keyTimer = time.AfterFunc(s.keyWait, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if !s.complete && !s.closed {
			s.fail(s.missing())
		}
	})
}

// missing names the ranks that have not come.
func (s *server) missing() string {
	var parts []string
	if ranks := s.listRanks(func(rank int) bool { return !s.came[rank] && s.wrongKey[rank] == "" }); ranks != "" {
		parts = append(parts, ranks+" never came")
	}
	if ranks := s.listRanks(func(rank int) bool { return s.wrongKey[rank] != "" }); ranks != "" {
		parts = append(parts, ranks+" came with another WEFT_JOB_KEY than that of rank 0")
	}
	return strings.Join(parts, ", and ")
}

// listRanks gives "rank 2" or "ranks 1, 4-7", and cuts a long list short.
func (s *server) listRanks(has func(rank int) bool) string {
	const maxRuns = 20
	var runs []string
	count := 0
	for first := 0; first < s.size; first++ {
		if !has(first) {
			continue
		}
		last, run := first, strconv.Itoa(first)
		for last+1 < s.size && has(last+1) {
			last++
		}
		if last == first+1 {
			last = first
		} else if last > first {
			run += "-" + strconv.Itoa(last)
		}
		runs, count, first = append(runs, run), count+last-first+1, last
	}
	switch {
	case count == 0:
		return ""
	case count == 1:
		return "rank " + runs[0]
	case len(runs) > maxRuns:
		return fmt.Sprintf("ranks %s and others, %d in all,", strings.Join(runs[:maxRuns], ", "), count)
	}
	return "ranks " + strings.Join(runs, ", ")
}
