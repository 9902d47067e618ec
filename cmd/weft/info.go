package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/units"
)

var infoCommand = command{
	name:    "info",
	summary: "list the providers and the variables, and say why a provider is unavailable",
	about: `Lists the providers, best first, with their devices, capabilities and limits.
One that is unavailable says why, and what to do. Exits 1 if none is available.
Then it lists every WEFT_ variable and its value; with --json, only for --variables.`,
	define: func(flags *flag.FlagSet) func([]string) error {
		var hints fabric.Hints
		providerFlag(flags, &hints, "all")
		flags.Func("caps", "require this `LIST` of capabilities, such as tagged,rma", func(text string) (err error) {
			hints.Caps, err = parseCaps(text)
			return err
		})
		flags.Func("inject-size", "require injects of this `SIZE`", func(text string) (err error) {
			hints.InjectSize, err = units.ParseSize(text)
			return err
		})
		asJSON := jsonFlag(flags)
		variables := flags.Bool("variables", false, "list only the WEFT_ variables and their values")
		return func([]string) error {
			if *variables {
				_, err := fabric.Discover(hints) // which finds the wrong values and the unknown names
				return errors.Join(showVariables(*asJSON), err)
			}
			err := showProviders(hints, *asJSON)
			if *asJSON || errors.Is(err, fabric.ErrInvalid) { // readers of JSON expect a provider on each line
				return err
			}
			return errors.Join(err, showVariables(false))
		}
	},
}

func parseCaps(text string) (fabric.Caps, error) {
	// Bits with no name of their own print as bit-N, behind those that have one.
	known, _, _ := strings.Cut(fabric.Caps(math.MaxUint64).String(), ",bit-")
	names := words(known)
	wrong := errors.New("want some of " + strings.Join(names, ", "))
	var caps fabric.Caps
	for _, name := range words(text) {
		bit := slices.Index(names, name)
		if bit < 0 {
			return 0, wrong
		}
		caps |= 1 << bit
	}
	if caps == 0 {
		return 0, wrong
	}
	return caps, nil
}

type providerRow struct {
	Provider     string      `json:"provider"`
	Available    bool        `json:"available"`
	Reason       string      `json:"reason"`
	Devices      []deviceRow `json:"devices"`
	Capabilities []string    `json:"capabilities"`
	Limits       limitsRow   `json:"limits"`
}

type deviceRow struct {
	Name      string   `json:"name"`
	Addresses []string `json:"addresses"`
	Detail    string   `json:"detail"`
}

type limitsRow struct {
	InjectSize   int `json:"inject_size"`
	Pieces       int `json:"pieces"`
	Channels     int `json:"channels"`
	AtomicSize   int `json:"atomic_size"`
	DatagramSize int `json:"datagram_size"`
	PrivateData  int `json:"private_data"`
}

func showProviders(hints fabric.Hints, asJSON bool) error {
	infos, failure := fabric.Discover(hints)
	if failure != nil && !errors.Is(failure, fabric.ErrNoProvider) {
		return failure
	}
	var rows []providerRow
	for _, info := range infos {
		rows = append(rows, describe(info))
	}
	// Discover passes over the unavailable in silence, if it finds any other.
	wanted := words(cmp.Or(hints.Provider, env.Provider.Text()))
	for _, p := range fabric.Providers() {
		listed := slices.ContainsFunc(rows, func(r providerRow) bool { return r.Provider == p.Name() })
		if listed || len(wanted) > 0 && !slices.Contains(wanted, p.Name()) {
			continue
		}
		var why *fabric.DiscoveryError
		if _, err := fabric.Query(p, hints); errors.As(err, &why) {
			rows = append(rows, providerRow{Provider: p.Name(), Reason: why.Rejections[0].Err.Error(), Devices: []deviceRow{}, Capabilities: []string{}})
		}
	}
	for _, row := range rows {
		if err := row.print(asJSON); err != nil {
			return err
		}
	}
	return failure
}

func describe(info fabric.Info) providerRow {
	l := info.Limits
	row := providerRow{
		Provider: info.Provider, Available: true, Devices: []deviceRow{}, Capabilities: words(info.Caps.String()),
		Limits: limitsRow{l.InjectSize, l.Pieces, l.Channels, l.AtomicSize, l.DatagramSize, l.PrivateData},
	}
	for _, d := range info.Devices {
		row.Devices = append(row.Devices, deviceRow{d.Name, append([]string{}, d.Addresses...), d.Detail})
	}
	return row
}

func (r providerRow) print(asJSON bool) error {
	if asJSON {
		return printJSON(r)
	}
	const line = "  %-13s %s\n"
	if !r.Available {
		return printf("%s: unavailable\n"+line, r.Provider, "reason", r.Reason)
	}
	text := r.Provider + ": available\n"
	for _, d := range r.Devices {
		device := strings.Join(append([]string{d.Name}, d.Addresses...), " ")
		if d.Detail != "" {
			device += " (" + d.Detail + ")"
		}
		text += fmt.Sprintf(line, "device", device)
	}
	text += fmt.Sprintf(line, "capabilities", strings.Join(r.Capabilities, ", "))
	text += fmt.Sprintf(line, "limits", fmt.Sprintf("inject %s, atomic %s, %d pieces, %d channels, private data %s",
		units.FormatSize(r.Limits.InjectSize), units.FormatSize(r.Limits.AtomicSize), r.Limits.Pieces, r.Limits.Channels, units.FormatSize(r.Limits.PrivateData)))
	if r.Limits.DatagramSize > 0 {
		text += fmt.Sprintf(line, "datagrams", fmt.Sprintf("up to %d bytes", r.Limits.DatagramSize))
	}
	return printf("%s", text)
}
