package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// word reads a name as people type it.
func word(text string) string { return strings.ToLower(strings.TrimSpace(text)) }

// words reads a list of names, with commas or spaces between them.
func words(text string) []string {
	return strings.Fields(strings.ReplaceAll(word(text), ",", " "))
}

func dashed(name string) string {
	if len(name) == 1 {
		return "-" + name
	}
	return "--" + name
}

func (c command) run(args []string) error {
	flags := flag.NewFlagSet(c.name, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	action := c.define(flags)
	err := flags.Parse(args)
	switch {
	case errors.Is(err, flag.ErrHelp):
		c.printHelp(os.Stdout, flags)
		return nil
	case err != nil:
		return explainFlag(flags, err)
	case c.arguments == "" && flags.NArg() > 0:
		return usagef("unexpected argument %q: want only the flags %s", flags.Arg(0), flagNames(flags))
	}
	return action(flags.Args())
}

// explainFlag rewords an error of package flag, which has no types to tell by.
func explainFlag(flags *flag.FlagSet, err error) error {
	if name, ok := strings.CutPrefix(err.Error(), "flag provided but not defined: -"); ok {
		return usagef("unknown flag %s: want one of %s", dashed(name), flagNames(flags))
	}
	if name, ok := strings.CutPrefix(err.Error(), "flag needs an argument: -"); ok {
		value, usage := flag.UnquoteUsage(flags.Lookup(name))
		return usagef("%s needs a value: %s %s, %s", dashed(name), dashed(name), value, usage)
	}
	text := err.Error()
	flags.VisitAll(func(f *flag.Flag) {
		text = strings.Replace(text, " for flag -"+f.Name+": ", " for "+dashed(f.Name)+": ", 1)
		text = strings.Replace(text, " for -"+f.Name+": parse error", " for "+dashed(f.Name)+": want true, false or no value", 1)
	})
	return usagef("%s", text)
}

func flagNames(flags *flag.FlagSet) string {
	var names []string
	flags.VisitAll(func(f *flag.Flag) { names = append(names, dashed(f.Name)) })
	return strings.Join(append(names, "--help"), ", ")
}

func (c command) printHelp(w io.Writer, flags *flag.FlagSet) {
	fmt.Fprintf(w, "%s\n\n%s\n\nFlags:\n", strings.TrimSpace("Usage: weft "+c.name+" [FLAG...] "+c.arguments), c.about)
	flags.VisitAll(func(f *flag.Flag) {
		value, usage := flag.UnquoteUsage(f)
		fmt.Fprintf(w, "  %-21s %s\n", dashed(f.Name)+" "+value, usage)
	})
}

func jsonFlag(flags *flag.FlagSet) *bool {
	return flags.Bool("json", false, "print one JSON object a line")
}

// providerFlag fills hints.Provider. An empty value is an error: it is more
// likely an unset shell variable than a wish for the default.
func providerFlag(flags *flag.FlagSet, hints *fabric.Hints, otherwise string) {
	var names []string
	for _, p := range fabric.Providers() {
		names = append(names, p.Name())
	}
	known := strings.Join(names, ", ")
	flags.Func("provider", "the provider's `NAME`: "+known+" (default WEFT_PROVIDER, or "+otherwise+")", func(text string) error {
		if hints.Provider = strings.Join(words(text), ","); hints.Provider == "" {
			return errors.New("want one of " + known)
		}
		return nil
	})
}

// hostPortFlag takes HOST:PORT, and refuses a port below least.
func hostPortFlag(address *string, least uint64) func(string) error {
	return func(text string) error {
		*address = strings.TrimSpace(text)
		_, port, _ := net.SplitHostPort(*address)
		if number, err := strconv.ParseUint(port, 10, 16); err != nil || number < least {
			return fmt.Errorf("want HOST:PORT, with a port from %d to 65535, such as 127.0.0.1:7000", least)
		}
		return nil
	}
}

// parseTime takes a bare number for seconds, as timeout(1) and mpiexec do.
func parseTime(text string) (time.Duration, error) {
	text = strings.ReplaceAll(word(text), " ", "")
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 {
		return 0, errors.New("want a time such as 30s, 10m or 1h30m")
	}
	return d, nil
}

// best returns the first provider that discovery finds.
func best(hints fabric.Hints) (fabric.Info, error) {
	infos, err := fabric.Discover(hints)
	if err != nil {
		return fabric.Info{}, err
	}
	return infos[0], nil
}

// printJSON prints one line. any: as in package json.
func printJSON(row any) error {
	e := json.NewEncoder(os.Stdout)
	e.SetEscapeHTML(false)
	return e.Encode(row)
}

// printf prints a part of a table. A full disk must not pass for success.
func printf(format string, args ...any) error { // any: as in fmt
	_, err := fmt.Printf(format, args...)
	return err
}
