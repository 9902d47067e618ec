//go:build ofi && cgo

package ofi

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
)

// A window is a second endpoint of libfabric, which serves the peers' reads and writes and does
// nothing else. Where software serves them, one that has begun goes on after its registration is
// closed. The only sure end to it is then to cut the window: to close it, and open another when
// a peer next asks. No packet passes through it, so a cut costs no link.
//
// A region may close on any goroutine, so the window has a lock of its own.
type window struct {
	port *port
	busy atomic.Int32 // the leases that are not lasting
	news atomic.Bool  // links have yet to hear of a cut, or of withdrawn grants
	cuts atomic.Uint64

	mu        sync.Mutex
	ep        *fi.Endpoint // nil until a peer asks
	taken     [fi.Batch]fi.Completion
	callers   map[string]*peer
	exposed   map[uint64]*exposure
	spare     []*exposure
	withdrawn []uint64 // the IDs of lasting grants
}

// An exposure is an offer or a region that libfabric knows.
type exposure struct {
	fi.Registration
	pinner  runtime.Pinner
	leases  int32
	lasting bool // it stays until it is withdrawn
}

// A view is the window as a link has last told its peer of it.
type view struct {
	open   bool
	cuts   uint64
	name   string // of the window
	caller string // the peer's endpoint, which is in the window's address vector
}

// expose makes memory reachable for a link. Unless the grant is lasting, release must follow.
func (w *window) expose(v *view, caller string, id uint64, buf []byte, rights wire.Flags, lasting bool) (fi.Registration, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err := w.show(v, caller); err != nil {
		return fi.Registration{}, err
	}
	e := w.exposed[id]
	if e == nil {
		if len(w.spare) == 0 {
			w.spare = append(w.spare, new(exposure))
		}
		e, w.spare = w.spare[len(w.spare)-1], w.spare[:len(w.spare)-1]
		if err := e.register(w, buf, rights); err != nil {
			return fi.Registration{}, err
		}
		w.exposed[id] = e
	}
	if e.lasting = e.lasting || lasting; !lasting {
		e.leases++
		w.busy.Add(1)
	}
	return e.Registration, nil
}

func (e *exposure) register(w *window, buf []byte, rights wire.Flags) (err error) {
	var allowed fi.Rights
	if rights&wire.Read != 0 {
		allowed |= fi.RemoteRead
	}
	if rights&wire.Write != 0 {
		allowed |= fi.RemoteWrite
	}
	e.pinner.Pin(&buf[0])
	for {
		if e.Registration, err = w.ep.Register(buf, allowed); err == nil {
			return nil
		}
		if !isShortage(err) || !w.port.cache.Flush() {
			e.pinner.Unpin()
			return err
		}
	}
}

// show opens the window if need be, and brings a view up to date. EFA's device serves only callers that it knows.
func (w *window) show(v *view, caller string) (err error) {
	if w.ep == nil {
		if w.ep, err = w.port.domain.OpenEndpoint(); err != nil {
			return err
		}
		w.callers = map[string]*peer{}
	}
	if w.shows(v) {
		return nil
	}
	if w.callers[caller] == nil {
		address, err := w.ep.Insert(caller)
		if err != nil {
			return err
		}
		w.callers[caller] = &peer{address: address}
	}
	w.callers[caller].users++
	*v = view{true, w.cuts.Load(), w.ep.Name, caller}
	return nil
}

func (w *window) shows(v *view) bool { return v.open && v.cuts == w.cuts.Load() }

// leave ends a view.
func (w *window) leave(v *view) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.shows(v) {
		return nil
	}
	v.open = false
	c := w.callers[v.caller]
	if c.users--; c.users > 0 {
		return nil
	}
	delete(w.callers, v.caller)
	return w.ep.Remove(c.address)
}

// release ends a lease that was granted after so many cuts, and reports whether it still stood.
// If it is unsettled, libfabric may be in the middle of its requests.
func (w *window) release(id, cuts uint64, unsettled bool) (stood bool, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	e := w.exposed[id]
	switch {
	case e == nil || cuts != w.cuts.Load():
		return false, nil
	case unsettled && !w.port.onDevice:
		return false, w.cut()
	}
	w.busy.Add(-1)
	if e.leases--; e.leases == 0 && !e.lasting {
		err = w.remove(id, e)
	}
	return true, err
}

// withdraw puts memory out of the peers' reach.
func (w *window) withdraw(id uint64) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	e := w.exposed[id]
	switch {
	case e == nil:
		return nil
	case e.leases > 0 && !w.port.onDevice:
		return w.cut()
	case e.lasting:
		w.withdrawn = append(w.withdrawn, id)
		w.announce()
	}
	return w.remove(id, e)
}

func (w *window) remove(id uint64, e *exposure) error {
	err := e.Close()
	e.pinner.Unpin()
	w.busy.Add(-e.leases)
	e.leases, e.lasting = 0, false
	delete(w.exposed, id)
	w.spare = append(w.spare, e)
	return err
}

func (w *window) announce() {
	w.news.Store(true)
	w.port.host.Wake()
}

func (w *window) cut() error {
	w.cuts.Add(1)
	w.announce()
	return w.shut()
}

func (w *window) shut() (err error) {
	for id, e := range w.exposed {
		err = errors.Join(err, w.remove(id, e))
	}
	if w.ep != nil {
		err = errors.Join(err, w.ep.Close())
	}
	w.ep, w.callers = nil, nil
	return err
}

func (w *window) close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.shut()
}

// serve lets libfabric work for the peers. The window has no requests of its own, and so no completions.
func (w *window) serve() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ep != nil {
		_, _, _ = w.ep.Poll(nil, &w.taken) // a peer finds out if it has failed
	}
}

// arm is [fi.Endpoint.Arm]. It gives s a copy of the descriptor, since a cut closes the original at any time.
func (w *window) arm(s *sleep) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.ep != s.windowOf {
		if s.dropWindow(); w.ep != nil {
			s.copyWindow(w.ep)
		}
	}
	return w.ep == nil || w.ep.Arm()
}

func (w *window) takeNews() (withdrawn []uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.news.Store(false)
	withdrawn, w.withdrawn = w.withdrawn, nil
	return withdrawn
}
