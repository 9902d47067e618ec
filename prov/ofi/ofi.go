// Package ofi is the provider over libfabric, for AWS's EFA, HPE's Slingshot and Omni-Path.
// Importing it registers the provider "ofi".
//
// It needs cgo and the build tag ofi. At run time it loads libfabric.so.1. If any of these is
// missing, or no provider of libfabric fits, discovery says so and the other providers still work.
//
// Each link has a TCP connection too, which finds the peer, tells a dead one from a stopped one,
// and repeats packets that were not acknowledged. See docs/ofi.md, which also says what this has and has not run on.
package ofi

import (
	"errors"
	"fmt"
	"strings"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/prov/internal/card"
	"github.com/weft-fabric/weft/prov/ofi/internal/fi"
	"github.com/weft-fabric/weft/util/engine"
)

const (
	name     = "ofi"
	priority = 15
)

// Config holds the settings that only ofi has. The zero value is the default.
// A zero field is filled from its variable, such as WEFT_OFI_COPY_LIMIT for CopyLimit.
type Config struct {
	// Provider names libfabric's provider, such as "efa" or "verbs;ofi_rxm". By default it is
	// the first of efa, cxi, opx and verbs that has a device. One that is no better than
	// TCP is used only if it is named.
	Provider string
	// Device names that provider's device, such as "cxi1". By default it follows
	// [fabric.DomainConfig.Interface] or, where devices have no IP address, processes spread over them.
	Device string
	// CopyLimit is the size of the largest message that is copied in sends, and not read by its
	// receiver. The default is 256 KiB.
	CopyLimit int
}

// settings are a Config that has been completed.
type settings struct {
	Config
	mimic fi.Mimic
}

const defaultCopyLimit = 256 << 10

func (c Config) complete() (s settings, err error) {
	s.Config = c
	err = errors.Join(
		env.Fill(&s.Provider, env.OFIProvider, "a name", env.ParseText),
		env.Fill(&s.Device, env.OFIDevice, "a name", env.ParseText),
		env.Fill(&s.CopyLimit, env.OFICopyLimit, "a size above 0, such as 64K", env.ParseSize),
		env.Fill(&s.mimic, env.OFIMimic, fi.MimicWords(), fi.ParseMimic),
	)
	s.Provider = strings.ToLower(strings.Join(strings.Fields(s.Provider), ""))
	switch {
	case err != nil:
	case strings.Trim(s.Provider, "abcdefghijklmnopqrstuvwxyz0123456789_;") != "":
		err = fmt.Errorf("ofi.Config.Provider, or %s, is %q; want one provider of libfabric, such as efa, cxi, opx or tcp", env.OFIProvider, s.Provider)
	case s.CopyLimit < 0:
		err = fmt.Errorf("ofi.Config.CopyLimit is %d; want 0 or more", s.CopyLimit)
	case s.CopyLimit == 0:
		s.CopyLimit = defaultCopyLimit
	}
	if err != nil {
		return s, fmt.Errorf("%w: %w", fabric.ErrInvalid, err)
	}
	return s, nil
}

var standard = New(Config{})

func init() { fabric.Register(standard) }

// Provider returns the registered provider, which has the default settings.
func Provider() fabric.Provider { return standard }

// New returns a provider with its own settings, for [fabric.Query].
func New(cfg Config) fabric.Provider { return engine.NewProvider(name, priority, Transport(cfg)) }

// Transport returns ofi as one of several transports for [engine.NewProvider]. If sockets comes
// after it, the two listen on one TCP port.
func Transport(cfg Config) engine.Transport { return transport{cfg} }

type transport struct{ cfg Config }

func (transport) Name() string { return name }

func (t transport) Probe(domain fabric.DomainConfig) (engine.Traits, error) {
	s, err := t.cfg.complete()
	if err != nil {
		return engine.Traits{}, err
	}
	if err := card.RefuseEncryption(domain, "libfabric"); err != nil {
		return engine.Traits{}, err
	}
	return probe(s, domain)
}

func (t transport) Open(domain fabric.DomainConfig) (engine.Device, error) {
	s, err := t.cfg.complete()
	if err != nil {
		return nil, err
	}
	return open(s, domain)
}
