// Weft shows, checks and measures the fabric providers of this machine, and
// starts parallel jobs.
//
// Usage:
//
//	weft info     lists the providers, and says why any is unavailable
//	weft check    runs the conformance suite on a provider
//	weft bench    measures latency, message rate, bandwidth and more
//	weft doctor   says which path each pair of processes gets, and what is wrong
//	weft run      starts the ranks of a job
//	weft version  prints the build
//
// "weft COMMAND --help" lists a command's flags. The exit status is 0 for
// success, 1 for a failure and 2 for a wrong command line; that of "weft run"
// is the job's.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/weft-fabric/weft/fabtests"
	"github.com/weft-fabric/weft/internal/launch"
	_ "github.com/weft-fabric/weft/prov/auto"
)

// A command is one of weft's verbs.
type command struct {
	name, summary string
	arguments     string // after the flags, in the usage line
	about         string
	// define declares the flags, and returns what to run once they are parsed.
	define func(*flag.FlagSet) func(args []string) error
}

var commands = []command{infoCommand, checkCommand, benchCommand, doctorCommand, runCommand, versionCommand}

// A usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { // any: as in fmt
	return usageError{fmt.Errorf(format, args...)}
}

// A statusError ends the program with a status other than 1.
type statusError struct {
	error  // nil if the reason has been printed
	status int
}

func main() {
	fabtests.ServeChild()
	launch.Serve()
	serveBenchPeer()
	os.Exit(dispatch(os.Args[1:]))
}

func dispatch(args []string) int {
	if len(args) == 0 {
		printOverview(os.Stderr)
		return 2
	}
	name, args := word(args[0]), args[1:]
	switch {
	case asksForHelp(name) && (len(args) == 0 || asksForHelp(word(args[0]))):
		printOverview(os.Stdout)
		return 0
	case asksForHelp(name):
		return dispatch([]string{args[0], "--help"})
	case name == "--version" || name == "-version":
		name = "version"
	}
	var names []string
	for _, c := range commands {
		if c.name == name {
			return report("weft "+name, c.run(args))
		}
		names = append(names, c.name)
	}
	return report("weft", usagef("unknown command %q: want one of %s", name, strings.Join(names, ", ")))
}

func asksForHelp(name string) bool {
	return name == "help" || name == "--help" || name == "-help" || name == "-h"
}

// report prints an error, and returns the exit status for it.
func report(who string, err error) int {
	if err == nil {
		return 0
	}
	exit, hasStatus := errors.AsType[statusError](err)
	if hasStatus && exit.error == nil {
		return exit.status
	}
	// The packages' own prefixes would only repeat ours.
	text := strings.ReplaceAll(strings.TrimPrefix(strings.TrimPrefix(err.Error(), "bench: "), "weft: "), ": weft: ", ": ")
	fmt.Fprintf(os.Stderr, "%s: %s\n", who, text)
	if errors.As(err, new(usageError)) {
		fmt.Fprintf(os.Stderr, "See \"%s --help\".\n", who)
		return 2
	}
	if hasStatus {
		return exit.status
	}
	return 1
}

func printOverview(w io.Writer) {
	fmt.Fprint(w, "Usage: weft COMMAND [FLAG...]\n\nCommands:\n")
	for _, c := range commands {
		fmt.Fprintf(w, "  %-8s %s\n", c.name, c.summary)
	}
	fmt.Fprint(w, `
"weft COMMAND --help" lists a command's flags.

Environment:
  WEFT_PROVIDER   the providers to consider, when --provider is not given
  WEFT_INTERFACE  the network interfaces, addresses or RDMA devices to use
  WEFT_LOG        debug, info, warn or error, for a log on standard error
`)
}
