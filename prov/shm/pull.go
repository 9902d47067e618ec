package shm

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/sys"
	"github.com/weft-fabric/weft/util/engine"
)

// Closing a link voids all its offers: it shuts the socket before any buffer is returned.
// So a socket that is still open after the copy shows that the process id still meant
// the sender, and that only a revoked offer may have changed.

const (
	pullSize      = 16 << 10 // below this the system call never pays
	pullStep      = 1 << 20  // bytes in one call
	maxPullPieces = 1024     // the limit of one call
)

type puller struct {
	chooser chooser
	pulls   []*engine.Transfer
	pulled  int // bytes of the first
	denied  bool
}

func (l *link) Start(t *engine.Transfer) {
	if t.Kind != engine.Pull || len(t.Key) != keySize || t.Len < pullSize || l.denied || l.pid == 0 ||
		!l.offers.theirs.stands(tokenOf(t.Key)) || l.wayFor(t.Len) == byRing {
		t.Decline()
		return
	}
	l.pulls = append(l.pulls, t)
	l.need()
}

// Stop implements [engine.Stopper].
func (l *link) Stop(t *engine.Transfer) bool {
	i := slices.Index(l.pulls, t)
	if i == 0 {
		l.pulled = 0
	}
	l.pulls, l.chooser.left = slices.Delete(l.pulls, i, i+1), 0
	return true
}

// gatherPulls lists the next bytes of the first transfers, for one call, and
// returns their number.
func (l *link) gatherPulls() (total int) {
	p, skip := l.port, l.pulled
	p.spans = p.spans[:0]
	for _, t := range l.pulls {
		if total == pullStep || p.vector.Len()+len(t.Local) > maxPullPieces {
			break
		}
		left := min(t.Len-skip, pullStep-total)
		p.spans = append(p.spans, sys.Span{Addr: le.Uint64(t.Key) + uint64(skip), Len: uint64(left)})
		total += left
		for _, b := range t.Local {
			if skip >= len(b) {
				skip -= len(b)
			} else if left > 0 {
				b = b[skip:][:min(len(b)-skip, left)]
				p.vector.Add(b)
				skip, left = 0, left-len(b)
			}
		}
	}
	return total
}

// pull makes one call, and ends the transfers that it finishes.
func (l *link) pull() {
	p, want := l.port, l.gatherPulls()
	n, errno := p.vector.ReadProcess(l.pid, p.spans)
	if n != want || sys.HungUp(l.fd) {
		l.declinePulls(errno)
		return
	}
	l.chooser.arrived(byPull, n, p.now)
	done := 0
	for l.pulled += n; done < len(l.pulls) && l.pulled >= l.pulls[done].Len; done++ {
		t := l.pulls[done]
		l.pulled -= t.Len
		if l.offers.theirs.end(tokenOf(t.Key)) {
			p.pulls++
			t.Done()
		} else {
			t.Decline()
		}
	}
	l.pulls = slices.Delete(l.pulls, 0, done)
}

// declinePulls leaves all to the ring.
func (l *link) declinePulls(errno unix.Errno) {
	p, pulls := l.port, l.pulls
	l.pulls, l.pulled, l.chooser.left = nil, 0, 0
	if errno == unix.EPERM || errno == unix.EACCES || errno == unix.ENOSYS {
		l.denied = true
		if p.pullsDenied++; p.pullsDenied == 1 {
			p.host.Log.Info("cross-memory attach is denied; large messages take two copies",
				"error", os.NewSyscallError("process_vm_readv", errno))
		}
	}
	for _, t := range pulls {
		t.Decline()
	}
}
