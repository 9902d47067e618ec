// Package env is the only place where the library reads WEFT_* variables.
package env

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/weft-fabric/weft/internal/units"
)

// A Variable is the name of one. Each is also in [Known].
type Variable string

// Those of package fabric.
const (
	Provider        Variable = "WEFT_PROVIDER"
	Transports      Variable = "WEFT_TRANSPORTS"
	Interface       Variable = "WEFT_INTERFACE"
	PortRange       Variable = "WEFT_PORT_RANGE"
	Advertise       Variable = "WEFT_ADVERTISE"
	SharedDir       Variable = "WEFT_SHARED_DIR"
	EagerLimit      Variable = "WEFT_EAGER_LIMIT"
	Wait            Variable = "WEFT_WAIT"
	Log             Variable = "WEFT_LOG"
	PeerTimeout     Variable = "WEFT_PEER_TIMEOUT"
	ConnectTimeout  Variable = "WEFT_CONNECT_TIMEOUT"
	Linger          Variable = "WEFT_LINGER"
	UnexpectedBytes Variable = "WEFT_UNEXPECTED_BYTES"
	CacheEntries    Variable = "WEFT_CACHE_ENTRIES"
	CacheBytes      Variable = "WEFT_CACHE_BYTES"
	Encrypt         Variable = "WEFT_ENCRYPT"
)

// Those of package verbs.
const (
	VerbsMaxTransfer    Variable = "WEFT_VERBS_MAX_TRANSFER"
	VerbsCopyLimit      Variable = "WEFT_VERBS_COPY_LIMIT"
	VerbsReceiveBuffers Variable = "WEFT_VERBS_RECEIVE_BUFFERS"
	VerbsPreconnect     Variable = "WEFT_VERBS_PRECONNECT"
	VerbsTrafficClass   Variable = "WEFT_VERBS_TRAFFIC_CLASS"
	VerbsServiceLevel   Variable = "WEFT_VERBS_SERVICE_LEVEL"
	VerbsStrictOrdering Variable = "WEFT_VERBS_STRICT_ORDERING"
	VerbsVectorPolicy   Variable = "WEFT_VERBS_VECTOR_POLICY"
	VerbsVector         Variable = "WEFT_VERBS_VECTOR"
	VerbsCPU            Variable = "WEFT_VERBS_CPU"
	VerbsOwnCQ          Variable = "WEFT_VERBS_OWN_CQ"
	VerbsMonitor        Variable = "WEFT_VERBS_MONITOR"
	VerbsMaxMappings    Variable = "WEFT_VERBS_MAX_MAPPINGS"
)

// Those of package ofi.
const (
	OFIProvider  Variable = "WEFT_OFI_PROVIDER"
	OFIDevice    Variable = "WEFT_OFI_DEVICE"
	OFICopyLimit Variable = "WEFT_OFI_COPY_LIMIT"
	OFIMimic     Variable = "WEFT_OFI_MIMIC"
)

// Those of package comm.
const (
	ReportAfter Variable = "WEFT_REPORT_AFTER"
	Profile     Variable = "WEFT_PROFILE"
	ReduceOrder Variable = "WEFT_REDUCE_ORDER"
	Multicast   Variable = "WEFT_MULTICAST"
	Goroutines  Variable = "WEFT_GOROUTINES"
)

// Those of package pmi.
const (
	Rendezvous  Variable = "WEFT_RENDEZVOUS"
	Rank        Variable = "WEFT_RANK"
	Size        Variable = "WEFT_SIZE"
	JobKey      Variable = "WEFT_JOB_KEY"
	JoinTimeout Variable = "WEFT_JOIN_TIMEOUT"
)

// Text returns the value, without white space around it.
func (v Variable) Text() string { return strings.TrimSpace(os.Getenv(string(v))) }

// Fill checks a variable that is set, and stores it if the field is zero. want says what parse takes.
func Fill[T comparable](field *T, v Variable, want string, parse func(string) (T, bool)) error {
	text := v.Text()
	if text == "" {
		return nil
	}
	value, ok := parse(text)
	if !ok {
		return fmt.Errorf("%s=%q: want %s", v, text, want)
	}
	var zero T
	if *field == zero {
		*field = value
	}
	return nil
}

// ParseText takes any value.
func ParseText(s string) (string, bool) { return s, true }

// ParseDuration takes a time above 0.
func ParseDuration(s string) (time.Duration, bool) {
	d, err := time.ParseDuration(strings.ToLower(strings.ReplaceAll(s, " ", "")))
	return d, err == nil && d > 0
}

// ParseSize takes a number of bytes above 0.
func ParseSize(s string) (int, bool) {
	n, err := units.ParseSize(s)
	return n, err == nil && n > 0
}

// ParseSwitch takes on or off, in the usual words.
func ParseSwitch(s string) (on, ok bool) {
	switch strings.ToLower(s) {
	case "on", "yes", "true", "1":
		return true, true
	case "off", "no", "false", "0":
		return false, true
	}
	return false, false
}
