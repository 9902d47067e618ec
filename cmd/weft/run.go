package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"

	"github.com/weft-fabric/weft/internal/hostfile"
	"github.com/weft-fabric/weft/internal/launch"
)

var runCommand = command{
	name:      "run",
	summary:   "start the ranks of a job, here or on other hosts",
	arguments: "PROGRAM [ARG...]",
	about: `Starts N copies of a program, and serves them PMI-1, as mpiexec does:

  weft run -n 4 ./heat --size 512
  weft run --hosts a,b:4,node[01-04]:8 ./heat

Lines of output stay whole, and rank 0 gets standard input. Ctrl-C is passed on.
When a rank fails the others are ended, and its status is that of the command.
No process is left behind.

Other hosts need nothing installed: weft and the program are copied there for the
job. Ranks fill the slots in order. They get this environment, and this directory
if the host has it.`,
	define: func(flags *flag.FlagSet) func([]string) error {
		var cfg launch.Config
		var lists, files []string
		flags.Func("n", "start `N` ranks (with hosts, the default is one for each slot)", func(text string) (err error) {
			cfg.Size, err = parseCount(text, launch.MaxRanks)
			return err
		})
		flags.Func("hosts", "run on the hosts in this `LIST`, each as HOST or HOST:SLOTS", func(text string) error {
			lists = append(lists, text)
			return nil
		})
		flags.Func("hostfile", "run on the hosts in this `FILE`, as for Open MPI, MPICH or Slurm", func(text string) error {
			files = append(files, text)
			return nil
		})
		flags.Func("rsh", "reach a host by `COMMAND` HOST SHELL-TEXT (default ssh)", func(text string) error {
			if cfg.RSH = strings.TrimSpace(text); cfg.RSH == "" {
				return errors.New(`want a command, such as "ssh -p 2222"`)
			}
			return nil
		})
		flags.BoolVar(&cfg.Shared, "shared", false, "copy nothing: the hosts have weft and the program at the same paths")
		flags.BoolVar(&cfg.Label, "label", false, "put the rank before each line of output")
		flags.BoolVar(&cfg.Bind, "bind", false, "keep each rank on its own share of the host's processors")
		flags.BoolVar(&cfg.KeepGoing, "keep-going", false, "let the others go on when a rank dies or a host is lost")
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
			if err := placeRanks(&cfg, lists, files); err != nil {
				return usageError{err}
			} else if cfg.Size == 0 {
				return usagef("-n is missing: want weft run -n N PROGRAM [ARG...]")
			} else if len(args) == 0 {
				return usagef("the program is missing: want weft run -n N PROGRAM [ARG...]")
			}
			cfg.Command = args
			return statusError{status: launch.Run(cfg)}
		}
	},
}

// placeRanks deals the ranks to the hosts, if the command line names any.
func placeRanks(cfg *launch.Config, lists, files []string) (err error) {
	var entries []hostfile.Entry
	switch {
	case len(files) > 1 || files != nil && lists != nil:
		return errors.New("want either --hosts or one --hostfile")
	case lists != nil:
		if entries, err = hostfile.Parse(strings.Join(lists, ",")); err != nil {
			return fmt.Errorf("--hosts: %w", err)
		}
	case files != nil:
		f, err := os.Open(files[0])
		if err != nil {
			return fmt.Errorf("--hostfile: %w", err)
		}
		defer func() { _ = f.Close() }()
		if entries, err = hostfile.Read(f); err != nil {
			return fmt.Errorf("--hostfile %s: %w", files[0], err)
		}
	case cfg.RSH != "":
		return errors.New("--rsh needs --hosts or --hostfile")
	default:
		return nil
	}
	if cfg.Size = cmp.Or(cfg.Size, hostfile.Slots(entries)); cfg.Size > launch.MaxRanks {
		return fmt.Errorf("the hosts have %d slots, and a job at most %d ranks: give -n", cfg.Size, launch.MaxRanks)
	}
	cfg.Hosts, err = hostfile.Deal(entries, cfg.Size)
	return err
}
