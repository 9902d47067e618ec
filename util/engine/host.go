package engine

import (
	"log/slog"
	"net/netip"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/util/engine/internal/handshake"
	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// A Host is the engine, as one [Port] sees it.
type Host struct {
	// Endpoint and Domain are the settings, with their defaults filled in.
	Endpoint fabric.EndpointConfig
	Domain   fabric.DomainConfig
	// Listen is the well-known address to listen on, if it is valid. Its IP may be
	// unspecified, for all, and its port 0, for any free one.
	Listen netip.AddrPort
	// Log names the transport in each record.
	Log *slog.Logger

	ep     *endpoint
	name   string
	traits Traits
	port   Port
	loan   *Loan // for which its port accepts connections too
}

// Watch has progress calls run ready while fd has any of the epoll events, and
// wakes sleepers for them. Another Watch of fd replaces it. A call of ready may
// be spurious.
func (h *Host) Watch(fd int, events uint32, ready Watcher) error {
	return h.ep.loop.Poller().Watch(fd, events, ready)
}

// Unwatch ends the watch of fd, if there is one. Call it before closing fd.
func (h *Host) Unwatch(fd int) { h.ep.loop.Poller().Unwatch(fd) }

// Wake wakes a sleeper, so that Poll runs. It alone may be called from any
// goroutine, until the port is closed.
func (h *Host) Wake() { h.ep.loop.Poller().Raise() }

// NewTimer returns a stopped timer. The port stops its timers when it closes.
func (h *Host) NewTimer(fire func()) *Timer { return &Timer{timer: h.ep.loop.NewTimer(fire)} }

// Now is the time on the engine's monotonic clock.
func (h *Host) Now() time.Duration { return h.ep.loop.Now() }

// Crowded reports whether processes take turns on this one's processor. A wait then yields after each
// poll, so an empty poll should make as few system calls as it can.
func (h *Host) Crowded() bool { return h.ep.loop.Crowded() }

// Expect says that a watched descriptor may soon be ready, so that the next poll looks.
// Otherwise polls may leave the watchers alone for 50 µs.
func (h *Host) Expect() { h.ep.loop.AskEpollNext() }

// Neighbours is the number of names in the endpoint's address vector that are on this
// host, its own included. A transport that sets memory aside for each link can size
// it by that.
func (h *Host) Neighbours() int { return h.ep.av.table.Neighbours() }

// Accept takes an incoming link, which is up. From then on the engine closes it.
func (h *Host) Accept(l Link) *Conn { return h.ep.accept(h, l) }

// NoDescriptors returns the bytes that tell a dialer that this process is at its limit of
// descriptors. A port sends them in place of Accept, or from an Admit that fails.
func (h *Host) NoDescriptors() []byte { return handshake.Refusal(handshake.VerdictNoDescriptors) }

// A Timer calls a function once, from a progress call. See [Host.NewTimer].
type Timer struct {
	timer *progress.Timer
}

// Reset makes the timer fire after d.
func (t *Timer) Reset(d time.Duration) { t.timer.Reset(d) }

// Stop keeps the timer from firing. It does nothing to a nil or stopped timer.
func (t *Timer) Stop() {
	if t != nil {
		t.timer.Stop()
	}
}
