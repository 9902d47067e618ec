package card

import (
	"os"
	"runtime"

	"github.com/weft-fabric/weft/internal/sys"
)

// A caller that polls without pause has to get along with two schedulers.

const (
	// After restAfter polls that found nothing, only one in restStride asks the
	// device, so that a quiet port does not slow an endpoint's other transports.
	restAfter  = 4096
	restStride = 16

	// Go's monitor thread takes the processor from a goroutine that has run for
	// 10 ms and is found in a cgo call, as a poller always is, and then checks
	// again every 20 µs. Rescheduling by choice, before that, keeps it away.
	breathPolls  = 64 // at least, since the last time
	breathSweeps = 2  // thorough polls, which are a millisecond apart

	// A software device runs in the kernel's worker threads, which may otherwise
	// wait out the poller's whole time slice.
	yieldStride = 4
	yieldPolls  = 1024 // after so many idle ones, nothing is on its way
)

// A Pace spaces a port's polls.
type Pace struct {
	Software bool // see IsSoftware

	idle          uint
	polls, sweeps int
}

// IsSoftware reports whether an RDMA device is a driver on top of a network interface, like Soft-RoCE.
func IsSoftware(device string) bool {
	_, err := os.Stat("/sys/class/infiniband/" + device + "/parent")
	return err == nil
}

// Expect says that there may soon be work.
func (p *Pace) Expect() { p.idle = 0 }

// Rests starts a poll, and reports whether it is to leave the device alone.
func (p *Pace) Rests(thorough bool) bool {
	p.idle++
	return p.idle > restAfter && p.idle%restStride != 0 && !thorough
}

// Polled ends a poll that did not rest.
func (p *Pace) Polled(thorough, found bool) {
	if found {
		p.idle = 0
	}
	if p.polls++; thorough {
		if p.sweeps++; p.sweeps >= breathSweeps && p.polls >= breathPolls {
			p.polls, p.sweeps = 0, 0
			runtime.Gosched()
		}
	}
	if p.Software && p.idle%yieldStride == yieldStride-1 && p.idle < yieldPolls {
		sys.Yield()
	}
}
