package main

import (
	"errors"
	"flag"
	"strconv"
	"strings"
	"time"

	"github.com/weft-fabric/weft/internal/launch"
)

var runCommand = command{
	name:      "run",
	summary:   "start the ranks of a job on this machine",
	arguments: "PROGRAM [ARG...]",
	about: `Starts N copies of a program, and serves them PMI-1, as mpiexec does:

  weft run -n 4 ./heat --size 512

Lines of output stay whole, and rank 0 gets standard input. Ctrl-C is passed on.
When a rank fails the others are ended, and its status is that of the command.
No process is left behind.`,
	define: func(flags *flag.FlagSet) func([]string) error {
		var cfg launch.Config
		flags.Func("n", "start `N` ranks (required)", func(text string) (err error) {
			cfg.Size, err = parseCount(text, launch.MaxRanks)
			return err
		})
		flags.BoolVar(&cfg.Label, "label", false, "put the rank before each line of output")
		flags.BoolVar(&cfg.Bind, "bind", false, "keep each rank on its own share of the host's processors")
		flags.Func("timeout", "end the job after this `TIME`, with status 124", func(text string) (err error) {
			cfg.Timeout, err = parseTime(text)
			return err
		})
		flags.Func("grace", "the `TIME` that ranks get before SIGKILL (default 5s; 2s after a failure)", func(text string) (err error) {
			cfg.Grace, err = parseTime(text)
			cfg.Grace = max(cfg.Grace, 1) // 0 would mean the default
			return err
		})
		return func(args []string) error {
			if cfg.Size == 0 {
				return usagef("-n is missing: want weft run -n N PROGRAM [ARG...]")
			} else if len(args) == 0 {
				return usagef("the program is missing: want weft run -n N PROGRAM [ARG...]")
			}
			cfg.Command = args
			return statusError{status: launch.Run(cfg)}
		}
	},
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
