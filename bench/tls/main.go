// Command tls compares weft's encrypted messages with crypto/tls over a net.Conn, on loopback.
//
//	go run ./bench/tls
//
// Each side is two processes, which do the same work: round trips of 8 bytes, and a stream
// of 1 MiB messages. Every payload is checked. The two are measured in turns, and the table
// has the medians, the best turn, and the processor time of both processes.
package main

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"time"
)

const (
	small = 8
	large = 1 << 20
)

var le = binary.LittleEndian

// A channel carries messages whose sizes both ends know.
type channel interface {
	send([]byte) error
	recv([]byte) error
}

// A contender is one way to make a channel. Listen tells its address, and waits for a dial.
type contender struct {
	name   string
	listen func(tell func(address string)) (channel, error)
	dial   func(address string) (channel, error)
}

var contenders = []contender{{"weft", listenWeft, dialWeft}, {"crypto/tls", listenTLS, dialTLS}}

func main() {
	turns := flag.Int("turns", 9, "measure each side this often")
	trips := flag.Int("trips", 20000, "round trips of 8 bytes in a turn")
	messages := flag.Int("messages", 500, "messages of 1 MiB in a turn")
	serve := flag.Int("serve", -1, "be the other process of this side (used by the program itself)")
	flag.Parse()
	log.SetFlags(0)
	var err error
	switch {
	case *turns < 1 || *trips < 1 || *messages < 1 || *serve >= len(contenders) || flag.NArg() > 0:
		err = errors.New("-turns, -trips and -messages must be above 0, and there are no arguments")
	case *serve >= 0:
		err = answer(contenders[*serve])
	default:
		err = compare(*turns, []job{{small, *trips}, {large, *messages}})
	}
	if err != nil {
		log.Fatal(err)
	}
}

// A job is one turn's work. Small messages are echoed, and large ones only go one way.
type job struct{ size, count int }

// A cost is for one message.
type cost struct{ wall, cpu float64 } // in seconds

func compare(turns int, jobs []job) error {
	var channels []channel
	for i := range contenders {
		ch, stop, err := start(i)
		if err != nil {
			return err
		}
		defer stop()
		channels = append(channels, ch)
	}
	fmt.Printf("%-7s %-11s %12s %10s %10s %10s\n", "size", "side", "µs a message", "best", "MB/s", "CPU µs")
	for _, j := range jobs {
		costs := make([][]cost, len(channels))
		for turn := range turns + 1 {
			for k := range channels {
				i := (k + turn) % len(channels)
				c, err := measure(channels[i], j)
				if err != nil {
					return fmt.Errorf("%s: %w", contenders[i].name, err)
				}
				if turn > 0 { // the first warms up
					costs[i] = append(costs[i], c)
				}
			}
		}
		for i, all := range costs {
			_, cpu := bestAndMedian(all, func(c cost) float64 { return c.cpu })
			best, wall := bestAndMedian(all, func(c cost) float64 { return c.wall })
			fmt.Printf("%-7d %-11s %12.2f %10.2f %10.1f %10.2f\n", j.size, contenders[i].name, wall*1e6, best*1e6, float64(j.size)/wall/1e6, cpu*1e6)
		}
	}
	return nil
}

func bestAndMedian(all []cost, of func(cost) float64) (best, median float64) {
	slices.SortFunc(all, func(a, b cost) int { return cmp.Compare(of(a), of(b)) })
	return of(all[0]), of(all[len(all)/2])
}

// start runs a contender's other process, and dials it.
func start(i int) (ch channel, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, nil, err
	}
	cmd := exec.Command(self, fmt.Sprint("-serve=", i))
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, nil, err
	}
	lines := bufio.NewScanner(out)
	lines.Scan()
	ch, err = contenders[i].dial(lines.Text())
	return ch, func() { _, _ = cmd.Process.Kill(), cmd.Wait() }, err
}

// payload returns the same bytes in both processes. Each message then gets its number.
func payload(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // it cannot fail
	return b
}

func cpuTime() time.Duration {
	var u syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &u) // it cannot fail
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}

func expect(ch channel, into, want []byte) error {
	if err := ch.recv(into); err != nil {
		return err
	}
	if !bytes.Equal(into, want) {
		return errors.New("a message has the wrong bytes")
	}
	return nil
}

func measure(ch channel, j job) (cost, error) {
	out, in := payload(j.size), make([]byte, small)
	order := le.AppendUint32(le.AppendUint32(nil, uint32(j.size)), uint32(j.count))
	err := ch.send(order)
	if err == nil {
		err = expect(ch, in, order)
	}
	began, cpu := time.Now(), cpuTime()
	for i := 0; i < j.count && err == nil; i++ {
		le.PutUint64(out, uint64(i))
		if err = ch.send(out); err == nil && j.size == small {
			err = expect(ch, in, out)
		}
	}
	if err == nil {
		err = ch.recv(in)
	}
	n := float64(j.count)
	if j.size == small {
		n *= 2
	}
	return cost{time.Since(began).Seconds() / n, (cpuTime() - cpu + time.Duration(le.Uint64(in))).Seconds() / n}, err
}

// answer is the other half of measure. It ends each job by sending its processor time.
func answer(c contender) error {
	ch, err := c.listen(func(address string) { fmt.Println(address) })
	for order := make([]byte, small); err == nil; {
		if err = ch.recv(order); err != nil {
			break
		}
		j := job{int(le.Uint32(order)), int(le.Uint32(order[4:]))}
		want, in := payload(j.size), make([]byte, j.size)
		err = ch.send(order)
		cpu := cpuTime()
		for i := 0; i < j.count && err == nil; i++ {
			le.PutUint64(want, uint64(i))
			if err = expect(ch, in, want); err == nil && j.size == small {
				err = ch.send(in)
			}
		}
		if err == nil {
			err = ch.send(le.AppendUint64(nil, uint64(cpuTime()-cpu)))
		}
	}
	return err
}
