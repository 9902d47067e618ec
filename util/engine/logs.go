package engine

import (
	"context"
	"log/slog"
	"time"

	"github.com/weft-fabric/weft/util/engine/internal/progress"
)

// Anyone can cause a refusal, so each kind of record has a quota in each period.
const (
	logQuota  = 10
	logPeriod = 10 * time.Second
)

// boundedLogs are the records of an endpoint that others can multiply.
type boundedLogs struct {
	refusals  boundedLog // dialers that were turned away, or that turned this side down
	dropouts  boundedLog // those that hung up or fell silent in the handshake
	fallbacks boundedLog
}

func (ep *endpoint) openLogs() {
	ep.logs = boundedLogs{
		refusals:  boundedLog{ep: ep, level: slog.LevelWarn, message: "connection refused"},
		dropouts:  boundedLog{ep: ep, level: slog.LevelInfo, message: "connection ended in the handshake"},
		fallbacks: boundedLog{ep: ep, level: slog.LevelWarn, message: "fell back to a slower transport"},
	}
}

func (l *boundedLogs) close() {
	l.refusals.summarize()
	l.dropouts.summarize()
	l.fallbacks.summarize()
}

// A boundedLog writes one kind of record up to its quota, and then says how many it left out.
type boundedLog struct {
	ep      *endpoint
	level   slog.Level
	message string

	periodEnd        time.Duration
	written, omitted int
	timer            *progress.Timer
}

func (b *boundedLog) write(log *slog.Logger, args ...any) { // any: as in slog
	loop := b.ep.loop
	now := loop.Now()
	if now >= b.periodEnd {
		b.summarize()
		b.periodEnd, b.written = now+logPeriod, 0
	}
	if b.written < logQuota {
		b.written++
		log.Log(context.Background(), b.level, b.message, args...)
	} else if b.omitted++; b.omitted == 1 {
		b.timer = loop.NewTimer(b.summarize)
		b.timer.Reset(b.periodEnd - now)
	}
}

func (b *boundedLog) summarize() {
	if b.timer.Stop(); b.omitted > 0 {
		b.ep.log.Log(context.Background(), b.level, "records left out", "of", b.message, "count", b.omitted)
		b.omitted = 0
	}
}

// Refused counts a connection that the port has turned away by itself, and logs it at a bounded rate.
func (h *Host) Refused(from string, why error) {
	h.ep.stats.Rejected++
	h.ep.logs.refusals.write(h.Log, "link", from, "error", why)
}
