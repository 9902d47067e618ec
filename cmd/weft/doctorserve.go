package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"time"
)

// Between two hosts the client is rank 0, and the server rank 1. For the time of an examination the
// server's endpoint has the port that was given, so that one open port is enough.

const (
	doctorGreeting = "weft doctor 1"
	maxTeamBytes   = 1 << 20 // in one examination
	greetingWait   = 2 * time.Second
)

// A doctorHello is the first value in each direction. The server's has only the greeting.
type doctorHello struct {
	Greeting string
	examTerms
	Dialed netip.AddrPort
}

// A connTeam is two processes with a connection.
type connTeam struct {
	conn     net.Conn
	in       *json.Decoder
	rank     int
	patience time.Duration
}

func newConnTeam(conn net.Conn, rank int, patience time.Duration) *connTeam {
	return &connTeam{conn, json.NewDecoder(io.LimitReader(conn, maxTeamBytes)), rank, patience}
}

func (t *connTeam) Rank() int { return t.rank }
func (t *connTeam) Size() int { return 2 }

// swap sends one value, and receives one.
func (t *connTeam) swap(own, theirs any) error { // any: as in package json
	err := t.conn.SetDeadline(time.Now().Add(t.patience))
	if err == nil {
		err = json.NewEncoder(t.conn).Encode(own)
	}
	if err == nil {
		err = t.in.Decode(theirs)
	}
	if err != nil {
		return fmt.Errorf("talking to %v: %w", t.conn.RemoteAddr(), err)
	}
	return nil
}

func (t *connTeam) gather(_ context.Context, own []byte) ([][]byte, error) {
	all := [][]byte{own, own}
	all[1-t.rank] = nil
	return all, t.swap(own, &all[1-t.rank])
}

func (t *connTeam) broadcast(ctx context.Context, value []byte) ([]byte, error) {
	all, err := t.gather(ctx, value)
	return all[0], err
}

func (t *connTeam) meet(ctx context.Context) error {
	_, err := t.gather(ctx, nil)
	return err
}

func tcpAddress(a net.Addr) netip.AddrPort {
	at, _ := netip.ParseAddrPort(a.String()) // which writes IPv4 in its own form
	return at
}

func (o *doctorOptions) visit() error {
	d, err := o.examineServer(context.Background())
	if err == nil {
		err = d.print(o.asJSON, true)
	}
	if err != nil {
		return err
	}
	return d.verdict()
}

func (o *doctorOptions) examineServer(ctx context.Context) (*diagnosis, error) {
	conn, err := (&net.Dialer{Timeout: o.Timeout}).DialContext(ctx, "tcp", o.connect)
	if err != nil {
		return o.unexamined(serverUnreachable(o.connect, err)), nil
	}
	defer func() { _ = conn.Close() }()
	t := newConnTeam(conn, 0, o.Timeout+greetingWait)
	var answer doctorHello
	if err := t.swap(doctorHello{doctorGreeting, o.examTerms, tcpAddress(conn.RemoteAddr())}, &answer); err != nil || answer.Greeting != doctorGreeting {
		return o.unexamined(finding{
			Severity: problem, Kind: "wrong-server", Text: o.connect + " takes connections, but does not answer as weft doctor",
			Remedy: "run weft doctor --listen there, of the same version. It serves one client at a time.",
		}), nil
	}
	t.patience = o.patience()
	e := exam{examTerms: o.examTerms, hints: o.hints, team: t, withServer: true}
	d, err := e.run(ctx)
	if err == nil {
		_, _ = conn.Read(make([]byte, 1)) // the server hangs up once it is ready for the next client
	}
	return d, err
}

// unexamined is the diagnosis of a client that has found no server.
func (o *doctorOptions) unexamined(why finding) *diagnosis {
	d := &diagnosis{reports: []rankReport{{Host: inspectHost(o.hints)}}}
	why.Ranks = []int{0}
	d.note(why)
	d.judgeHosts()
	return d
}

func (o *doctorOptions) serve() error {
	info, err := best(o.hints)
	if err != nil {
		return err
	}
	ctx, stop := interruptible()
	defer stop()
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", o.listen)
	if err != nil {
		return err
	}
	at := tcpAddress(l.Addr())
	err = listenRow{info.Provider, at.String()}.print(o.asJSON)
	hints := o.hints
	hints.Config.PortRange = strconv.Itoa(int(at.Port()))
	if info.Config.Interface == "" && !at.Addr().IsUnspecified() {
		hints.Config.Interface = at.Addr().String()
	}
	for err == nil {
		var t *connTeam
		var hello doctorHello
		if t, hello, err = awaitClient(ctx, l); err != nil {
			break
		}
		e := exam{examTerms: hello.examTerms, hints: hints, team: t, withServer: true}
		if hello.Dialed.IsValid() && hello.Dialed != tcpAddress(t.conn.LocalAddr()) && info.Config.Advertise == "" {
			e.hints.Config.Advertise = hello.Dialed.String() // the address is translated on the way
		}
		interrupt := context.AfterFunc(ctx, func() { _ = t.conn.Close() })
		if _, err := e.run(ctx); err != nil && ctx.Err() == nil {
			fmt.Fprintln(os.Stderr, "weft doctor: dropped a client:", printable(err.Error()))
		}
		l, err = new(net.ListenConfig).Listen(ctx, "tcp", at.String())
		interrupt()
		_ = t.conn.Close()
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// awaitClient closes the listener.
func awaitClient(ctx context.Context, l net.Listener) (*connTeam, doctorHello, error) {
	defer func() { _ = l.Close() }()
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()
	for {
		var hello doctorHello
		conn, err := l.Accept()
		if err != nil {
			return nil, hello, err
		}
		t := newConnTeam(conn, 1, greetingWait)
		err = t.swap(doctorHello{Greeting: doctorGreeting}, &hello)
		if err == nil && hello.Greeting == doctorGreeting && min(hello.Timeout, hello.Time) > 0 && max(hello.Timeout, hello.Time) <= longestExamTime {
			t.patience = hello.patience()
			return t, hello, nil
		}
		if !errors.Is(err, io.EOF) { // which is a health check
			fmt.Fprintf(os.Stderr, "weft doctor: %v is not a weft doctor of this version\n", conn.RemoteAddr())
		}
		_ = conn.Close()
	}
}
