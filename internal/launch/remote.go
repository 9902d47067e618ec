package launch

import (
	"cmp"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/env"
	"github.com/weft-fabric/weft/internal/launch/internal/keeper"
	"github.com/weft-fabric/weft/internal/launch/internal/local"
	"github.com/weft-fabric/weft/internal/launch/internal/mux"
)

const (
	// defaultPatience is how long a host may take to let us in, or stay silent. It is below
	// the fabric's peer timeout, so that we name a lost host before the ranks fail over it.
	defaultPatience = 20 * time.Second
	// leastPatience covers a few pings, and a login on a good day.
	leastPatience = 2 * time.Second
	// maxLogins is the number of hosts that we log in to and copy to at a time.
	maxLogins = 32
)

// ownVariables describe a host or a login. Each host keeps its own, and gets all others
// from us. One that ends in "_" stands for all that begin so.
var ownVariables = []string{
	"HOME", "USER", "LOGNAME", "SHELL", "MAIL", "HOST", "HOSTNAME", "PWD", "OLDPWD", "SHLVL", "TMPDIR",
	"DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY", "KRB5CCNAME", "SLURMD_NODENAME", "SSH_", "XDG_RUNTIME_DIR", "XDG_SESSION_", "DBUS_",
}

func staysHere(setting string) bool {
	name := variableName(setting)
	return name == "_" || slices.ContainsFunc(ownVariables, func(own string) bool {
		return name == own || strings.HasSuffix(own, "_") && strings.HasPrefix(name, own)
	})
}

// remotes is what the connections to all hosts have in common.
type remotes struct {
	setup     setup
	loginTime time.Duration
	keeper    *keeper.Keeper // ends the logins if we are killed, and pings for us while we are stopped
	turns     chan struct{}  // holds a token for each login that is under way
}

// startRemotes has an agent on each host run its ranks.
func (j *job) startRemotes() error {
	r := &remotes{turns: make(chan struct{}, maxLogins)}
	for v, field := range map[env.Variable]*time.Duration{env.ConnectTimeout: &r.loginTime, env.PeerTimeout: &r.setup.Patience} {
		if err := env.Fill(field, v, "a time above 0, such as 30s", env.ParseDuration); err != nil {
			return err
		}
		*field = max(cmp.Or(*field, defaultPatience), leastPatience)
	}
	s := &r.setup
	s.Plan = local.Plan{Args: j.Command, Env: slices.DeleteFunc(os.Environ(), staysHere), Size: j.Size, Bind: j.Bind}
	s.Dir, _ = os.Getwd() // without one, the ranks stay where the login puts them
	s.Umask = unix.Umask(0)
	unix.Umask(s.Umask)
	if path, err := exec.LookPath(j.Command[0]); err == nil { // or else the hosts may have it
		s.Plan.Path = path
		if !filepath.IsAbs(path) {
			s.Plan.Path = s.Dir + "/" + path // not cleaned: ".." may follow a link
		}
		target, _ := filepath.EvalSymlinks(s.Plan.Path)
		s.System = slices.Contains([]string{"/bin", "/sbin", "/usr/bin", "/usr/sbin"}, filepath.Dir(target))
		if !j.Shared {
			s.Digest = digest(path)
		}
	}
	var err error
	if r.keeper, err = keeper.Start(""); err != nil {
		return fmt.Errorf("start the job's keeper: %w", err)
	}
	j.remotes = r
	for _, given := range j.Hosts {
		c := &connection{job: j, host: j.addHost(given.Name, given.Ranks), setup: r.setup}
		c.direct = j.RSH == "" && isThisMachine(given.Name)
		c.setup.Plan.Ranks, c.setup.Copied = given.Ranks, !j.Shared && !c.direct
		ctx, cancel := context.WithCancelCause(context.Background())
		c.host.hangUp = func() { cancel(errHungUp) }
		j.connections++
		go func() {
			err := c.run(ctx, cancel)
			j.post(func() { j.disconnected(c.host, err) })
		}()
	}
	return nil
}

// stopRemotes returns when no process of ours is left.
func (j *job) stopRemotes() {
	if j.remotes != nil {
		j.hangUp()
		j.serveUntil(func() bool { return j.connections == 0 })
		j.remotes.keeper.Dismiss()
	}
}

func (j *job) hangUp() {
	for _, h := range j.hosts {
		if h.hangUp != nil {
			h.hangUp()
		}
	}
}

func isThisMachine(name string) bool {
	own, _ := os.Hostname()
	short, _, _ := strings.Cut(own, ".")
	return slices.ContainsFunc([]string{"localhost", "127.0.0.1", "::1", own, short}, func(s string) bool { return strings.EqualFold(s, name) })
}

// disconnected takes the end of a connection. err is nil if we hung up.
func (j *job) disconnected(h *host, err error) {
	j.connections--
	if err != nil {
		j.hostLost(h, err)
	}
	j.hostFinished(h)
}

var errHungUp = errors.New("hung up")

// A connection leads to one host's agent. It reaches the job only through post.
type connection struct {
	job    *job
	host   *host
	setup  setup
	direct bool // the host is this machine, and needs no ssh
	ready  bool
}

// run returns when the login is over, with nil if we hung up.
func (c *connection) run(ctx context.Context, cancel context.CancelCauseFunc) error {
	defer cancel(nil)
	select {
	case c.job.remotes.turns <- struct{}{}:
	case <-ctx.Done():
		return nil
	}
	endTurn := sync.OnceFunc(func() { <-c.job.remotes.turns })
	defer endTurn()
	l, err := c.logIn()
	if err != nil {
		return fmt.Errorf("cannot reach host %s: %w", c.host.name, err)
	}
	go func() {
		<-l.exited
		time.Sleep(hangUpTime / 4) // for its last words, unless a child of it holds the pipe
		cancel(errors.New("the connection was closed"))
	}()

	patience := hangUpTime
	if err = c.greet(ctx, cancel, l); err == nil {
		err = c.serve(ctx, l, endTurn)
	} else if ctx.Err() != nil {
		err, patience = context.Cause(ctx), hangUpTime/10 // no agent has anything to clean up
	}
	ending := l.close(patience)
	if errors.Is(err, errHungUp) {
		return nil
	}
	what := "cannot start on host"
	if c.ready {
		what = "lost host"
	}
	if ending != "" {
		ending = " (" + ending + ")"
	}
	return fmt.Errorf("%s %s: %w%s%s", what, c.host.name, err, ending, l.chatter.indented())
}

func (c *connection) logIn() (*login, error) {
	self, err := os.Executable()
	script := sharedScript
	if err == nil && c.setup.Copied {
		script, err = copyScriptForSelf()
	}
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(self, agentVerb)
	if !c.direct {
		cmd = rshCommand(cmp.Or(c.job.RSH, "ssh"), c.host.name, script)
	}
	cmd.Env = append(os.Environ(), c.job.remotes.keeper.Mark)
	return startLogin(cmd)
}

// greet returns when the agent runs.
func (c *connection) greet(ctx context.Context, cancel context.CancelCauseFunc, l *login) error {
	defer l.interruptWith(ctx)()
	limit := c.job.remotes.loginTime
	overdue := time.AfterFunc(limit, func() {
		cancel(fmt.Errorf("no answer in %v; if it is only slow, raise %s", limit, env.ConnectTimeout))
	})
	defer overdue.Stop()
	if !c.direct {
		platform, err := l.await(shellGreeting)
		overdue.Reset(limit)
		if err == nil && c.setup.Copied {
			err = l.sendSelf(platform, func() { overdue.Reset(limit) })
		} else if err == nil {
			self, _ := os.Executable() // logIn has checked it
			_, err = fmt.Fprintln(l.in, self)
		}
		if err != nil {
			return err
		}
	}
	version, err := l.await(agentGreeting)
	if err == nil && version != agentVersion {
		return errors.New("the weft there is another build: leave out --shared, or install this one")
	}
	return err
}

// serve passes on orders and news until the connection ends.
func (c *connection) serve(ctx context.Context, l *login, endTurn func()) error {
	conn := mux.New(ctx, l.reader, l.in, streamCount)
	conn.SetPatience(c.setup.Patience)
	c.job.remotes.keeper.StandIn(l.in, mux.Ping()) // a launcher that is stopped is only slow
	control := conn.Stream(controlStream)
	go func() {
		encoder := gob.NewEncoder(control)
		for err := encoder.Encode(c.setup); err == nil; {
			select {
			case o := <-c.host.orders:
				err = encoder.Encode(o)
			case <-conn.Context().Done():
				return
			}
		}
	}()

	j, h := c.job, c.host
	for decoder := gob.NewDecoder(control); ; {
		var n news
		if err := decoder.Decode(&n); err != nil {
			return cmp.Or(context.Cause(conn.Context()), err)
		}
		rank := n.Event.Rank
		if _, ours := slices.BinarySearch(c.setup.Plan.Ranks, rank); !ours && (n.Kind == attached || n.Kind == happened && n.Event.Kind == local.Exited) {
			return mux.ErrGarbled
		}
		switch n.Kind {
		case happened:
			if n.Event.Kind == local.Ready {
				c.ready = true
				endTurn()
			}
			j.post(func() { j.handle(h, n.Event) })
		case wantProgram:
			go func(to io.WriteCloser) {
				_ = sendFile(to, c.setup.Plan.Path) // the agent checks the digest
				_ = to.Close()
			}(conn.Stream(programStream))
		case attached:
			stdout, stderr, pmi := rankStreams(rank)
			streams := local.Streams{Stdout: conn.Stream(stdout), Stderr: conn.Stream(stderr), PMI: conn.Stream(pmi)}
			j.post(func() { j.attach(rank, streams) })
			if rank == 0 {
				go j.copyInput(conn.Stream(inputStream))
			}
		case swept, notSwept:
			j.post(func() { j.hostSwept(h, n.Kind == swept) })
		}
	}
}
