//go:build ofi && cgo

package ofi

import (
	"fmt"
	"slices"

	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/prov/ofi/internal/wire"
)

func (p *port) Poll(thorough bool) (found bool) {
	if !p.used {
		return false
	}
	serves := thorough || p.window.busy.Load() > 0
	if p.pace.Rests(serves || len(p.refused) > 0) {
		return false
	}
	if serves {
		p.window.serve()
	}
	p.polling = true
	const rounds = 16 // of a thorough poll
	for range rounds {
		n := p.held
		if p.held = 0; n == 0 {
			n = p.take()
		}
		p.dispatch(n)
		if found = found || n > 0; n == 0 || !thorough {
			break
		}
	}
	if p.window.news.Load() {
		p.spreadNews()
	}
	if len(p.refused) > 0 {
		p.postAgain()
	}
	if len(p.dirty) > 0 {
		found = true
		p.settle()
	}
	p.polling = false
	p.sleep.active = p.sleep.active || found
	p.pace.Polled(thorough, found)
	return found
}

// expect says that libfabric may soon have completions.
func (p *port) expect() {
	p.pace.Expect()
	p.sleep.active = true
}

// take posts the spent receives again, and returns the number of completions in p.taken.
func (p *port) take() int {
	if p.broken != nil {
		return 0
	}
	posted, taken, err := p.ep.Poll(p.reposts, &p.taken)
	p.counts.polls++
	if posted > 0 {
		p.reposts = slices.Delete(p.reposts, 0, posted)
	}
	if err != nil {
		p.broken = fmt.Errorf("%v has failed: %w", p.device.offer, err)
		for _, l := range p.links {
			l.fail(p.broken)
		}
	}
	return taken
}

func (p *port) dispatch(n int) {
	for i := range n {
		c := &p.taken[i]
		o, err := p.ops[c.ID], c.Err()
		if o.request.Kind == fi.Receive {
			if err == nil {
				p.received(o.chunk.Buf[:c.Length])
			}
			p.reposts = append(p.reposts, o.request)
			continue
		}
		to := o.to
		p.flying--
		o.to, to.proven = nil, to.proven || err == nil
		if err != nil {
			o.link.watch.trouble = err
		}
		if o.request.Kind == fi.Send {
			o.link.sent(o, err == nil)
		} else {
			o.link.moved(o, err == nil)
		}
		p.forget(to)
	}
}

// received drops a packet that is a stranger's, or for a link that has closed.
func (p *port) received(packet []byte) {
	h, ok := wire.ParseHeader(packet)
	if p.recent == nil || p.recent.token != h.Token {
		p.recent = p.links[h.Token]
	}
	if l := p.recent; ok && l != nil {
		l.hear()
		l.receive(h, packet)
	}
}

func (p *port) postAgain() {
	n := len(p.refused)
	for i := range n { // those that are refused again go behind them
		l := p.refused[i]
		l.refused = false
		l.postAll()
	}
	p.refused = slices.Delete(p.refused, 0, n)
}

// mark has the end of this poll, or else the next one, settle l.
func (p *port) mark(l *link) {
	if !l.marked {
		l.marked, p.dirty = true, append(p.dirty, l)
		if p.pace.Expect(); !p.polling {
			p.host.Wake()
		}
	}
}

func (p *port) settle() {
	for i := 0; i < len(p.dirty); i++ { // it may grow meanwhile
		l := p.dirty[i]
		p.dirty[i], l.marked = nil, false
		l.settle()
	}
	p.dirty = p.dirty[:0]
}
