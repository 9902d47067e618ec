package main

import (
	"context"
	"errors"
	"flag"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/pmi"
)

// The doctor's processes talk through the launcher, or over one plain connection, and never
// through the fabric that they examine. In the order of an examination:
//
//	doctorteam.go      that way of talking, and doctorserve.go the one between two hosts
//	doctorhost.go      what a process finds out about its own host
//	doctorplan.go      which pairs are tried, and when
//	doctorexam.go      the steps, and doctorprobe.go the traffic of one pair
//	doctorfindings.go  what it all means, and the remedies
//	doctorreport.go    the output

var doctorCommand = command{
	name:    "doctor",
	summary: "say which path each pair of processes gets, and what is wrong",
	about: `Says which path each pair of processes gets and why not a better one, measures
it, and names what is wrong, with a remedy. It exits 1 if it finds a problem.

  weft doctor                     two processes on this host
  weft run -n 8 weft doctor       all ranks, under this or any other launcher
  weft doctor --listen :7000      on host a, and on another:
  weft doctor --connect a:7000`,
	define: func(flags *flag.FlagSet) func([]string) error {
		o := &doctorOptions{examTerms: examTerms{Timeout: 5 * time.Second, Time: 200 * time.Millisecond}}
		providerFlag(flags, &o.hints, "the best")
		flags.Func("listen", "serve clients on `HOST:PORT` until interrupted", hostPortFlag(&o.listen, 0))
		flags.Func("connect", "examine the way to the server on `HOST:PORT`", hostPortFlag(&o.connect, 1))
		flags.Func("timeout", "the `TIME` for which a pair tries to connect (default 5s)", examTimeFlag(&o.Timeout))
		flags.Func("time", "the `TIME` for which a pair is measured, or less if there are many (default 200ms)", examTimeFlag(&o.Time))
		flags.BoolVar(&o.All, "all", false, "try and list every pair, also of more than "+strconv.Itoa(fewRanks)+" ranks")
		asJSON := jsonFlag(flags)
		return func([]string) (clash error) {
			o.asJSON = *asJSON
			flags.Visit(func(f *flag.Flag) {
				if o.listen != "" && f.Name != "listen" && f.Name != "json" && f.Name != "provider" {
					clash = usagef("--listen does not go with --%s: give that to the client", f.Name)
				}
			})
			switch {
			case clash != nil:
				return clash
			case o.listen != "":
				return o.serve()
			case o.connect != "":
				return o.visit()
			}
			return o.underLauncher()
		}
	},
}

type doctorOptions struct {
	examTerms
	hints           fabric.Hints
	listen, connect string
	asJSON          bool
}

// examTerms are what all processes of an examination agree on.
type examTerms struct {
	Timeout, Time time.Duration
	All           bool
}

const longestExamTime = time.Minute

// patience bounds the wait for another process to finish a step.
func (t examTerms) patience() time.Duration { return time.Minute + 4*t.Timeout + t.Time }

func examTimeFlag(d *time.Duration) func(string) error {
	return func(text string) (err error) {
		if *d, err = parseTime(text); err != nil || *d == 0 || *d > longestExamTime {
			return errors.New("want a time above 0 and up to 1m, such as 200ms or 5s")
		}
		return nil
	}
}

func (o *doctorOptions) underLauncher() error {
	ctx := context.Background()
	launcher, err := pmi.Connect(ctx)
	if errors.Is(err, pmi.ErrNoLauncher) {
		return becomeLauncher()
	} else if err != nil {
		return err
	}
	e := exam{examTerms: o.examTerms, hints: o.hints, team: &launcherTeam{Client: launcher, patience: o.patience()}}
	d, err := e.run(ctx)
	if err == nil && d != nil {
		err = d.print(o.asJSON, o.All) // ahead of Finalize, after which a launcher may end this process
	}
	if err != nil {
		return errors.Join(err, launcher.Close())
	}
	ctx, cancel := context.WithTimeout(ctx, o.patience())
	defer cancel()
	if err := launcher.Finalize(ctx); err != nil || d == nil {
		return err
	}
	return d.verdict()
}

// becomeLauncher runs this command line again, as two ranks.
func becomeLauncher() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	return syscall.Exec(self, append([]string{os.Args[0], "run", "-n", "2", self}, os.Args[1:]...), os.Environ())
}
