//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/util/engine"
)

// health tells the ports of one memory that their device has failed. They all watch its
// events, and whichever is polled first reads them.
type health struct {
	failure atomic.Pointer[error]
	mu      sync.Mutex
	hosts   map[*engine.Host]struct{}
}

func (h *health) join(host *engine.Host) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.failure.Load(); err != nil {
		return fmt.Errorf("the device has failed (%w): open a new domain", *err)
	}
	if h.hosts == nil {
		h.hosts = map[*engine.Host]struct{}{}
	}
	h.hosts[host] = struct{}{}
	return nil
}

func (h *health) leave(host *engine.Host) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.hosts, host)
}

func (h *health) fail(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failure.CompareAndSwap(nil, &cause)
	for host := range h.hosts {
		host.Wake()
	}
}

// watch has read run, and then a poll, when fd is readable.
func (p *port) watch(fd int, read func()) error {
	p.watched = append(p.watched, fd)
	return p.host.Watch(fd, unix.EPOLLIN, func(events uint32) {
		p.polling = true
		read()
		if events&(unix.EPOLLERR|unix.EPOLLHUP) != 0 { // It stays so for ever.
			p.host.Unwatch(fd)
			p.memory.health.fail(errors.New("its driver has been unloaded or reset"))
		}
		p.Poll(true)
		p.polling = false
	})
}

func (p *port) readDeviceEvents() {
	for {
		e, ok := p.memory.ctx.NextEvent()
		if !ok {
			return
		}
		p.host.Log.Debug("device event", "device", p.adapter.Name, "event", e.Text)
		if e.Fatal {
			p.memory.health.fail(errors.New(e.Text))
		}
	}
}

func (p *port) checkHealth() {
	if cause := p.memory.health.failure.Load(); cause != nil {
		p.fail(*cause)
	}
}

// fail ends every link, present and future.
func (p *port) fail(cause error) {
	if p.broken != nil {
		return
	}
	p.broken = fmt.Errorf("%s has failed: %w", p.adapter.Name, cause)
	p.host.Log.Error("the device has failed", "error", p.broken)
	for l := range p.links {
		l.fail(p.broken)
	}
}
