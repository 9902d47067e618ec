package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"time"

	"github.com/weft-fabric/weft/fabric"
)

// benchPeerVerb starts the second process of a benchmark. It takes its orders
// from an argument, prints its name, and serves until its input ends.
const benchPeerVerb = "internal-bench-peer"

type peerOrders struct {
	Provider, Endpoint string
	Blocking, Pin      bool
}

// A benchPeer is the second process, as the first one sees it.
type benchPeer struct {
	name     fabric.Name
	process  *exec.Cmd
	lifeline io.Closer
}

func startBenchPeer(orders peerOrders) (*benchPeer, error) {
	if orders.Pin && runtime.NumCPU() < 2 {
		return nil, errors.New("--pin needs two CPUs, and this process may use only one: leave it out")
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(orders)
	if err != nil {
		return nil, err
	}
	p := &benchPeer{process: exec.Command(self, benchPeerVerb, string(text))}
	p.process.Stderr = os.Stderr
	if p.lifeline, err = p.process.StdinPipe(); err != nil {
		return nil, err
	}
	output, err := p.process.StdoutPipe()
	if err == nil {
		err = p.process.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start the second process: %w", err)
	}
	line, err := bufio.NewReader(output).ReadString('\n')
	if err == nil {
		p.name, err = fabric.ParseName(line)
	}
	if err != nil {
		return nil, cmp.Or(p.stop(), err)
	}
	return p, nil
}

func (p *benchPeer) stop() error {
	_ = p.lifeline.Close()
	// A peer that was stopped would never see that.
	overdue := time.AfterFunc(10*time.Second, func() { _ = p.process.Process.Kill() })
	defer overdue.Stop()
	if err := p.process.Wait(); err != nil {
		return fmt.Errorf("the second process failed: %w", err)
	}
	return nil
}

// serveBenchPeer returns at once, unless this is the second process.
func serveBenchPeer() {
	if len(os.Args) == 3 && os.Args[1] == benchPeerVerb {
		os.Exit(report("weft bench: second process", runBenchPeer(os.Args[2])))
	}
}

func runBenchPeer(text string) error {
	var orders peerOrders
	if err := json.Unmarshal([]byte(text), &orders); err != nil {
		return err
	}
	info, err := best(fabric.Hints{Provider: orders.Provider})
	if err != nil {
		return err
	}
	keepLocal(&info)
	node, err := openNode(info, nodeConfig(orders.Endpoint, orders.Blocking), orders.Pin, 1)
	if err != nil {
		return err
	}
	name, err := node.Name().MarshalText()
	if err == nil {
		err = printf("%s\n", name)
	}
	if err != nil {
		return errors.Join(err, node.Close())
	}
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		_, _ = io.Copy(io.Discard, os.Stdin)
	}()
	return serveUntilDone(ctx, node)
}
