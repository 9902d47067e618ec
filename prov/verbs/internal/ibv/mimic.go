//go:build verbs && cgo

package ibv

import (
	"errors"
	"math/bits"
	"time"

	"golang.org/x/sys/unix"
)

// Mimic makes a software device act more like a card, with the real device still
// underneath. Only tests set it, in a process of their own, before they open anything.
var Mimic struct {
	// Edit changes what a device reports. Its MaxQPs is then enforced, for this process.
	Edit func(*Device)
	// ChargeQueues locks as much memory for each queue as mlx5 does.
	ChargeQueues bool
	// RouteDelay holds each [RouteResolved] back, as a busy subnet manager does.
	RouteDelay time.Duration
}

const cardPage = 4096

func powerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }

// CardQPBytes is what mlx5 locks for a queue pair: see mlx5_calc_wq_size in rdma-core.
func CardQPBytes(cfg QPConfig) int {
	const overhead, block, piece = 192, 64, 16
	request := (overhead + max(piece, 4+cfg.Inline) + block - 1) / block * block
	bytes := powerOfTwo(cfg.Sends*request) + max(powerOfTwo(max(cfg.Receives, 1))*piece, block)
	return (bytes + cardPage - 1) / cardPage * cardPage
}

// CardCQBytes is what mlx5 locks for a CQ.
func CardCQBytes(entries int) int { return max(powerOfTwo(entries+1)*64, cardPage) }

func (c *Context) charge(bytes int) (refund func(), err error) {
	if !Mimic.ChargeQueues {
		return func() {}, nil
	}
	buf, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	mr, err := c.Register(buf, LocalWrite)
	if err != nil {
		return nil, errors.Join(err, unix.Munmap(buf))
	}
	return func() { _, _ = mr.Deregister(), unix.Munmap(buf) }, nil // A test sees a leak in VmPin.
}

type lateEvent struct {
	CMEvent
	due time.Time
}

// Next takes an event and acknowledges it.
func (m *Manager) Next() (CMEvent, bool) {
	if len(m.late) > 0 && time.Now().After(m.late[0].due) {
		e := m.late[0].CMEvent
		m.late = m.late[1:]
		return e, true
	}
	for {
		e, ok := m.take()
		if !ok || e.Step != RouteResolved || Mimic.RouteDelay == 0 {
			return e, ok
		}
		m.late = append(m.late, lateEvent{e, time.Now().Add(Mimic.RouteDelay)})
	}
}
