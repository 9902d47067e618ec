package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/fabtests/bench"
	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/units"
)

var benchCommand = command{
	name:    "bench",
	summary: "measure latency, message rate, bandwidth and more",
	about: `Measures two processes on this machine, or this one against a server, and prints
each row as it comes. With no --test it runs latency, rate and bandwidth. With no
--size it sweeps sizes.

Tests:
  latency               tagged ping-pong: one-way time, in us
  triggered             the same, with each answer started by a counter
  rate, bandwidth       windows of 64 tagged messages: million a second, or MB/s
  put, get              windows of 64 remote writes or reads: MB/s
  mr-hit, mr-miss       register and close a region, cached or not: us
  allreduce, allgather  one collective call on two ranks: us`,
	define: func(flags *flag.FlagSet) func([]string) error {
		o := &benchOptions{time: bench.DefaultTime, endpoint: endpointKinds[0]}
		providerFlag(flags, &o.hints, "the best")
		flags.Func("test", "the test's `NAME`, or several with commas between them", o.setTests)
		flags.Func("size", "the `SIZE` of one operation, such as 8, 4K or 1MiB", o.setSize)
		flags.Func("time", "the `TIME` that each row is measured for (default 400ms)", o.setTime)
		flags.Func("listen", "serve clients on `HOST:PORT` until interrupted", hostPortFlag(&o.listen, 0))
		flags.Func("connect", "measure against the server on `HOST:PORT`", func(text string) (err error) {
			if o.server, err = fabric.ParseName(text); err != nil {
				return errors.New("want HOST:PORT, with a port from 1 to 65535, such as 127.0.0.1:7000")
			}
			return nil
		})
		flags.Func("endpoint", "the `KIND` of endpoint, the same on both sides: "+strings.Join(endpointKinds, ", ")+" (default reliable)", o.setEndpoint)
		flags.BoolVar(&o.pin, "pin", false, "keep the two processes on the first two allowed CPUs")
		flags.BoolVar(&o.blocking, "blocking", false, "use the library's defaults: automatic progress, locks and blocking waits")
		asJSON := jsonFlag(flags)
		return func([]string) error {
			o.asJSON = *asJSON
			if o.listen == "" {
				return o.measure()
			}
			var clash error
			flags.Visit(func(f *flag.Flag) {
				if slices.Contains([]string{"connect", "test", "size", "time"}, f.Name) {
					clash = usagef("--listen does not go with --%s: give that to the client", f.Name)
				}
			})
			if clash != nil {
				return clash
			}
			return o.serve()
		}
	},
}

type benchOptions struct {
	hints  fabric.Hints
	tests  []bench.Test
	sizes  []int
	time   time.Duration
	listen string
	server fabric.Name

	endpoint string // one of endpointKinds

	pin, blocking, asJSON bool
}

func (o *benchOptions) setTests(text string) error {
	o.tests = nil
	for _, name := range words(text) {
		o.tests = append(o.tests, bench.Test(name))
	}
	known := bench.Tests()
	if len(o.tests) == 0 || slices.ContainsFunc(o.tests, func(t bench.Test) bool { return !slices.Contains(known, t) }) {
		return fmt.Errorf("want one of %s", strings.ReplaceAll(strings.Trim(fmt.Sprint(known), "[]"), " ", ", "))
	}
	return nil
}

var endpointKinds = []string{"reliable", "connected", "datagram", "multicast"}

func (o *benchOptions) setEndpoint(text string) error {
	if o.endpoint = word(text); !slices.Contains(endpointKinds, o.endpoint) {
		return errors.New("want one of " + strings.Join(endpointKinds, ", "))
	}
	return nil
}

// nodeConfig is what both sides of a measurement have in common.
func nodeConfig(endpoint string, blocking bool) bench.Config {
	return bench.Config{Blocking: blocking, Connected: endpoint == "connected", Datagram: endpoint == "datagram", Multicast: endpoint == "multicast"}
}

func (o *benchOptions) setSize(text string) error {
	size, err := units.ParseSize(text)
	if err == nil && size > bench.MaxSize {
		return errors.New("want at most " + units.FormatSize(bench.MaxSize))
	}
	o.sizes = []int{size}
	return err
}

func (o *benchOptions) setTime(text string) error {
	var ok bool
	if o.time, ok = env.ParseDuration(word(text)); !ok {
		return errors.New("want a time above 0 with its unit, such as 400ms or 2s")
	}
	return nil
}

// sweep returns the sizes of a test that was given none.
func sweep(t bench.Test) []int {
	switch t {
	case bench.Rate:
		return []int{8, 64, 512, 4 << 10}
	case bench.Bandwidth, bench.Put, bench.Get, bench.MRHit, bench.MRMiss:
		return []int{4 << 10, 64 << 10, 1 << 20}
	}
	return []int{8, 512, 4 << 10, 64 << 10, 1 << 20}
}

func (o *benchOptions) cases() ([]bench.Case, error) {
	tests := o.tests
	if tests == nil {
		tests = []bench.Test{bench.Latency, bench.Rate, bench.Bandwidth}
	}
	var cases []bench.Case
	for _, t := range tests {
		sizes := o.sizes
		if cfg := nodeConfig(o.endpoint, false); sizes == nil && (cfg.Datagram || cfg.Multicast) {
			sizes = []int{8, 64, 512} // which fit in a packet of any medium
		} else if sizes == nil {
			sizes = sweep(t)
		}
		for _, size := range sizes {
			c := bench.Case{Test: t, Size: size, Time: o.time}
			if err := c.Validate(); err != nil {
				return nil, usagef("--size: %w", err)
			}
			cases = append(cases, c)
		}
	}
	return cases, nil
}

func (o *benchOptions) measure() (err error) {
	cases, err := o.cases()
	if err != nil {
		return err
	}
	info, err := best(o.hints)
	if err != nil {
		return err
	}
	server := o.server
	if server.IsZero() {
		keepLocal(&info)
		// The peer starts first, to inherit all the allowed CPUs.
		var p *benchPeer
		if p, err = startBenchPeer(peerOrders{info.Provider, o.endpoint, o.blocking, o.pin}); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, p.stop()) }()
		server = p.name
	}
	node, err := openNode(info, nodeConfig(o.endpoint, o.blocking), o.pin, 0)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, node.Close()) }()
	for i, c := range cases {
		r, err := node.Measure(context.Background(), server, c)
		if err != nil {
			return err
		}
		row := benchRow{info.Provider, c.Test, c.Size, r.Value, r.Unit, r.AllocsPerOp, r.Ops, r.Path, o.blocking, o.endpoint}
		if err := row.print(o.asJSON, i == 0); err != nil {
			return err
		}
	}
	return nil
}

// keepLocal keeps two processes of one machine from listening to the network.
func keepLocal(info *fabric.Info) {
	if info.Config.Interface == "" && (info.Provider == "sockets" || info.Provider == "auto") {
		info.Config.Interface = "lo"
	}
}

func openNode(info fabric.Info, cfg bench.Config, pinned bool, rank int) (*bench.Node, error) {
	if pinned {
		if err := pin(rank); err != nil {
			return nil, fmt.Errorf("--pin: %w", err)
		}
	}
	return bench.Open(info, cfg)
}

func (o *benchOptions) serve() error {
	info, err := best(o.hints)
	if err != nil {
		return err
	}
	ctx, stop := interruptible()
	defer stop()
	cfg := nodeConfig(o.endpoint, o.blocking)
	cfg.Listen, cfg.Dropped = o.listen, func(err error) { fmt.Fprintln(os.Stderr, "weft bench: dropped a client:", err) }
	node, err := openNode(info, cfg, o.pin, 1)
	if err != nil {
		return err
	}
	if err := (listenRow{info.Provider, node.Name().String()}).print(o.asJSON); err != nil {
		return errors.Join(err, node.Close())
	}
	return serveUntilDone(ctx, node)
}

func serveUntilDone(ctx context.Context, node *bench.Node) error {
	err := node.Serve(ctx)
	_ = node.Close() // what it could not deliver was for a client that was cut off
	if ctx.Err() != nil {
		return nil
	}
	return err
}

type listenRow struct {
	Provider string `json:"provider"`
	Listen   string `json:"listen"`
}

func (r listenRow) print(asJSON bool) error {
	if asJSON {
		return printJSON(r)
	}
	return printf("%s: listening on %s\n", r.Provider, r.Listen)
}

type benchRow struct {
	Provider    string     `json:"provider"`
	Test        bench.Test `json:"test"`
	Size        int        `json:"size"`
	Value       float64    `json:"value"`
	Unit        string     `json:"unit"`
	AllocsPerOp float64    `json:"allocs_per_op"`
	Ops         int64      `json:"ops"`
	Path        string     `json:"path"`
	Blocking    bool       `json:"blocking"`
	Endpoint    string     `json:"endpoint"`
}

func (r benchRow) print(asJSON, first bool) error {
	if asJSON {
		return printJSON(r)
	}
	const line = "%-14s %-10s %10s %12s %-7s %9s\n"
	if first {
		if err := printf(line, "PROVIDER", "TEST", "SIZE", "VALUE", "UNIT", "ALLOCS/OP"); err != nil {
			return err
		}
	}
	provider, decimals := r.Provider, 3
	if r.Path != "" && r.Path != r.Provider {
		provider += " (" + r.Path + ")"
	}
	if r.Value >= 100 {
		decimals = 1
	} else if r.Value < 0.1 {
		decimals = 6
	}
	return printf(line, provider, r.Test, units.FormatSize(r.Size), fmt.Sprintf("%.*f", decimals, r.Value), r.Unit, fmt.Sprintf("%.3f", r.AllocsPerOp))
}
