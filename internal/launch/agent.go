package launch

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/weft-fabric/weft/internal/launch/internal/local"
	"github.com/weft-fabric/weft/internal/launch/internal/mux"
)

// An agent runs one host's ranks for a launcher. When the connection ends, for
// whatever reason, it kills them and removes its files.
type agent struct {
	setup
	conn   *mux.Conn
	news   chan news
	folder string // of the copies, if any
}

// serveAgent returns at once, unless a launcher started this process as its agent.
func serveAgent() {
	if len(os.Args) != 2 || os.Args[1] != agentVerb {
		return
	}
	ctx, _ := signal.NotifyContext(context.Background(), unix.SIGINT, unix.SIGTERM, unix.SIGHUP)
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE) // the ranks must not outlive us
	fmt.Fprint(standard(1), "\n"+agentGreeting+agentVersion+"\n")
	a := &agent{conn: mux.New(ctx, standard(0), standard(1), streamCount), news: make(chan news, 64)}
	if err := a.run(); ctx.Err() != nil {
		fmt.Fprintln(standard(2), "weft:", context.Cause(ctx))
	} else if err != nil {
		fmt.Fprintln(standard(2), "weft:", err)
	}
	os.Exit(0)
}

func (a *agent) run() error {
	control := a.conn.Stream(controlStream)
	orders := gob.NewDecoder(control)
	a.conn.SetPatience(defaultPatience)
	if err := orders.Decode(&a.setup); err != nil {
		return err
	}
	a.conn.SetPatience(a.Patience)
	go func() {
		for encoder := gob.NewEncoder(control); ; {
			_ = encoder.Encode(<-a.news) // receiveOrders notices a broken connection
		}
	}()
	if self, _ := os.Executable(); a.Copied && strings.HasPrefix(filepath.Base(filepath.Dir(self)), folderPrefix) {
		a.folder = filepath.Dir(self)
	}

	last := news{Kind: swept}
	if h, err := a.prepare(); err != nil {
		a.tell(local.CannotStart(a.Plan.Args[0], err))
	} else if h.Orders = a.receiveOrders(orders); !h.Run() {
		last.Kind = notSwept
	}
	_ = os.RemoveAll(a.folder) // the shell that started us tries too
	a.news <- last
	<-a.conn.Context().Done() // the launcher hangs up when it has all the output
	return nil
}

func (a *agent) tell(e local.Event) {
	if e.Kind == local.Ready && a.folder != "" {
		// The keeper runs, so our own copy can go. Not even a crash of the host then leaves it behind.
		_, _ = os.Remove(filepath.Join(a.folder, "weft")), os.Remove(a.folder)
	}
	a.news <- news{Kind: happened, Event: e}
}

func (a *agent) receiveOrders(from *gob.Decoder) <-chan local.Order {
	orders := make(chan local.Order)
	go func() {
		for {
			var o local.Order
			if from.Decode(&o) != nil {
				orders <- local.Order{Kind: local.Finish}
				return
			}
			orders <- o
		}
	}()
	return orders
}

func (a *agent) prepare() (*local.Host, error) {
	h := &local.Host{Plan: a.Plan, Folder: a.folder, Tell: a.tell, Attach: a.attach}
	unix.Umask(a.Umask)
	dir := a.Dir
	if os.Chdir(dir) != nil {
		dir, _ = os.Getwd() // where the login has put us
	}
	h.Env = overlay(os.Environ(), append(a.Plan.Env, "PWD="+dir))

	var err error
	if h.Path, err = a.findProgram(); err != nil {
		return nil, err
	}
	// The program may start itself again, by the name that it was given.
	if typed, err := exec.LookPath(h.Args[0]); err != nil || !sameFile(typed, h.Path) {
		h.Args = slices.Concat([]string{h.Path}, h.Args[1:])
	}
	if h.Ranks[0] == 0 {
		var w *os.File
		if h.Input, w, err = os.Pipe(); err != nil {
			return nil, err
		}
		go func() {
			_, _ = io.Copy(w, a.conn.Stream(inputStream)) // an error means that the rank wants no more
			_ = w.Close()
		}()
	}
	return h, nil
}

func sameFile(a, b string) bool {
	statA, errA := os.Stat(a)
	statB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(statA, statB)
}

func variableName(setting string) string {
	name, _, _ := strings.Cut(setting, "=")
	return name
}

func overlay(base, top []string) []string {
	set := map[string]bool{}
	for _, v := range top {
		set[variableName(v)] = true
	}
	return append(slices.DeleteFunc(base, func(v string) bool { return set[variableName(v)] }), top...)
}

// findProgram copies the program only if it must: in its own place it finds the files beside it.
func (a *agent) findProgram() (string, error) {
	if a.Plan.Path == "" {
		return exec.LookPath(a.Plan.Args[0])
	}
	path, err := exec.LookPath(a.Plan.Path)
	if err != nil && a.System {
		path, err = exec.LookPath(filepath.Base(a.Plan.Path))
	}
	if a.folder == "" || a.Digest == nil || err == nil && (a.System || bytes.Equal(digest(path), a.Digest)) {
		return path, err
	}
	path = filepath.Join(a.folder, "bin", filepath.Base(a.Plan.Path))
	if err := a.fetchProgram(path); err != nil {
		return "", errors.New("copy it: " + err.Error()) // not wrapped: the cause is not the program's
	}
	return path, nil
}

func (a *agent) fetchProgram(path string) error {
	if err := os.Mkdir(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o700)
	if err != nil {
		return err
	}
	a.news <- news{Kind: wantProgram}
	_, err = io.Copy(f, a.conn.Stream(programStream))
	if err = errors.Join(err, f.Close()); err == nil && !bytes.Equal(digest(path), a.Digest) {
		return errors.New("it changed meanwhile")
	}
	return err
}

func (a *agent) attach(rank int, s local.Streams) {
	stdout, stderr, pmi := rankStreams(rank)
	a.news <- news{Kind: attached, Event: local.Event{Rank: rank}}
	go drain(a.conn.Stream(stdout), s.Stdout)
	go drain(a.conn.Stream(stderr), s.Stderr)
	go drain(a.conn.Stream(pmi), s.PMI)
	go drain(unclosed{s.PMI}, io.NopCloser(a.conn.Stream(pmi)))
}

// unclosed is a writer that someone else closes.
type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }
