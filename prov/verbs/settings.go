package verbs

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/util/cqpool"
	"github.com/weft-fabric/weft/util/monitor"
)

const (
	maxTrafficClass = 255
	maxServiceLevel = 15
)

// complete fills the zero fields from the environment, and checks all.
func (c Config) complete() (Config, error) {
	const size, count, onOff = "a size above 0, such as 64K", "a whole number", "on or off"
	whole := upTo(math.MaxInt32)
	err := errors.Join(
		env.Fill(&c.MaxTransfer, env.VerbsMaxTransfer, size, env.ParseSize),
		env.Fill(&c.CopyLimit, env.VerbsCopyLimit, size, env.ParseSize),
		env.Fill(&c.ReceiveBuffers, env.VerbsReceiveBuffers, count, whole),
		env.Fill(&c.TrafficClass, env.VerbsTrafficClass, "a number from 0 to 255, such as 106 for DSCP 26 with ECN", upTo(maxTrafficClass)),
		env.Fill(&c.ServiceLevel, env.VerbsServiceLevel, "a number from 0 to 15", upTo(maxServiceLevel)),
		env.Fill(&c.Preconnect, env.VerbsPreconnect, onOff, env.ParseSwitch),
		env.Fill(&c.StrictOrdering, env.VerbsStrictOrdering, onOff, env.ParseSwitch),
		env.Fill(&c.OwnCQ, env.VerbsOwnCQ, onOff, env.ParseSwitch),
		env.Fill(&c.VectorPolicy, env.VerbsVectorPolicy, "least-loaded, round-robin, fixed or near-cpu", oneOf(map[string]cqpool.Policy{
			"leastloaded": cqpool.LeastLoaded, "roundrobin": cqpool.RoundRobin, "fixed": cqpool.Fixed, "nearcpu": cqpool.NearCPU,
		})),
		env.Fill(&c.Vector, env.VerbsVector, count, whole),
		env.Fill(&c.CPU, env.VerbsCPU, count, whole),
		env.Fill(&c.Monitor.Mode, env.VerbsMonitor, "auto, userfaultfd or heap-only", oneOf(map[string]monitor.Mode{
			"auto": monitor.Auto, "userfaultfd": monitor.RequireUserfaultfd, "heaponly": monitor.HeapOnly,
		})),
		env.Fill(&c.Monitor.MaxMappings, env.VerbsMaxMappings, count, whole),
	)
	switch {
	case err != nil:
	case c.MaxTransfer < 0 || c.CopyLimit < 0 || c.ReceiveBuffers < 0 || c.Vector < 0 || c.CPU < 0:
		err = fmt.Errorf("verbs.Config has MaxTransfer %d, CopyLimit %d, ReceiveBuffers %d, Vector %d and CPU %d; none may be negative",
			c.MaxTransfer, c.CopyLimit, c.ReceiveBuffers, c.Vector, c.CPU)
	case c.VectorPolicy < cqpool.LeastLoaded || c.VectorPolicy > cqpool.NearCPU:
		err = fmt.Errorf("verbs.Config has the unknown VectorPolicy %d", c.VectorPolicy)
	case c.TrafficClass < 0 || c.TrafficClass > maxTrafficClass || c.ServiceLevel < 0 || c.ServiceLevel > maxServiceLevel:
		err = fmt.Errorf("verbs.Config has TrafficClass %d and ServiceLevel %d; want 0 to %d, and 0 to %d",
			c.TrafficClass, c.ServiceLevel, maxTrafficClass, maxServiceLevel)
	default:
		return c, nil
	}
	return c, fmt.Errorf("%w: %w", fabric.ErrInvalid, err)
}

// upTo takes decimal numbers, and hexadecimal ones as switches' manuals have them.
func upTo(most uint64) func(string) (int, bool) {
	return func(s string) (int, bool) {
		base := 10
		digits, hex := strings.CutPrefix(strings.ToLower(s), "0x")
		if hex {
			base = 16
		}
		n, err := strconv.ParseUint(digits, base, 31)
		return int(n), err == nil && n <= most
	}
}

func oneOf[T comparable](values map[string]T) func(string) (T, bool) {
	return func(s string) (T, bool) {
		value, ok := values[strings.NewReplacer("-", "", "_", "", " ", "").Replace(strings.ToLower(s))]
		return value, ok
	}
}
