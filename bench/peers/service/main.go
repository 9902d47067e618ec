// Ordinary Go services between two processes, over the standard library's sockets or weft's stream.
//
//	PROGRAM MEDIUM WORK:BYTES:CALLERS   prints the case, and the elapsed and CPU us of one call
//
// MEDIUM is tcp, unix, or a provider of weft. WORK is echo, http1, http2 or grpc. A call sends BYTES
// and gets a short answer. CPU time is that of both processes.
package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/stream"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

const address = "127.0.0.1:7000"

var (
	medium, work  string
	size, callers int
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func value[T any](v T, err error) T {
	must(err)
	return v
}

func config() stream.Config { return stream.Config{Hints: fabric.Hints{Provider: medium}} }

func listen() (net.Listener, error) {
	switch medium {
	case "tcp":
		return net.Listen("tcp", address)
	case "unix":
		return net.Listen("unix", "@service")
	}
	return stream.Listen(address, config())
}

var mux = sync.OnceValue(func() *stream.Mux { return value(stream.Open("", config())) })

func dial(ctx context.Context, _ string) (net.Conn, error) {
	switch medium {
	case "tcp":
		return net.Dial("tcp", address)
	case "unix":
		return net.Dial("unix", "@service")
	}
	return mux().Dial(ctx, address)
}

func protocols() *http.Protocols {
	p := new(http.Protocols)
	p.SetHTTP1(work == "http1")
	p.SetUnencryptedHTTP2(work == "http2")
	return p
}

// serve answers each request with its last byte.
func serve(l net.Listener) {
	switch work {
	case "echo":
		for {
			conn := value(l.Accept())
			go func() {
				for in := make([]byte, size); ; {
					if _, err := io.ReadFull(conn, in); err != nil {
						return
					}
					value(conn.Write(in[size-1:]))
				}
			}()
		}
	case "http1", "http2":
		must((&http.Server{Protocols: protocols(), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			value(io.CopyN(io.Discard, r.Body, int64(size-1)))
			value(io.Copy(w, r.Body))
		})}).Serve(l))
	case "grpc":
		last := func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			var in wrapperspb.BytesValue
			must(decode(&in))
			return wrapperspb.Bytes(in.Value[size-1:]), nil
		}
		server := grpc.NewServer()
		server.RegisterService(&grpc.ServiceDesc{ServiceName: "s", Methods: []grpc.MethodDesc{{MethodName: "last", Handler: last}}}, nil)
		must(server.Serve(l))
	}
}

// A call sends a request, and returns the answer.
type call func(request []byte) []byte

// client returns a function that makes the call of one more caller.
func client(ctx context.Context) func() call {
	switch work {
	case "echo":
		return func() call {
			conn, answer := value(dial(ctx, "")), make([]byte, 1)
			return func(request []byte) []byte {
				value(conn.Write(request))
				value(io.ReadFull(conn, answer))
				return answer
			}
		}
	case "http1", "http2":
		c := http.Client{Transport: &http.Transport{Protocols: protocols(), MaxIdleConnsPerHost: callers,
			DialContext: func(ctx context.Context, _, to string) (net.Conn, error) { return dial(ctx, to) }}}
		return func() call {
			return func(request []byte) []byte {
				response := value(c.Post("http://"+address, "application/octet-stream", bytes.NewReader(request)))
				defer func() { must(response.Body.Close()) }()
				return value(io.ReadAll(response.Body))
			}
		}
	case "grpc":
		c := value(grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(dial)))
		return func() call {
			return func(request []byte) []byte {
				var answer wrapperspb.BytesValue
				must(c.Invoke(ctx, "/s/last", wrapperspb.Bytes(request), &answer))
				return answer.Value
			}
		}
	}
	log.Fatal("bad work ", work)
	return nil
}

// load has every caller call for the period, and returns the number of calls.
func load(calls []call, period time.Duration) float64 {
	var done atomic.Int64
	var group sync.WaitGroup
	end := time.Now().Add(period)
	for _, call := range calls {
		group.Go(func() {
			for request := make([]byte, size); time.Now().Before(end); done.Add(1) {
				request[size-1]++
				if !bytes.Equal(call(request), request[size-1:]) {
					log.Fatal("wrong answer")
				}
			}
		})
	}
	group.Wait()
	return float64(done.Load())
}

func cpu() int64 {
	var usage syscall.Rusage
	must(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return usage.Utime.Nano() + usage.Stime.Nano()
}

func main() {
	medium = os.Args[1]
	value(fmt.Sscan(strings.ReplaceAll(os.Args[2], ":", " "), &work, &size, &callers))
	if len(os.Args) > 3 { // the server tells its CPU time for each line of input
		go serve(value(listen()))
		for in := bufio.NewScanner(os.Stdin); in.Scan(); {
			fmt.Println(cpu())
		}
		return
	}
	server := exec.Command(os.Args[0], medium, os.Args[2], "serve")
	server.Stderr = os.Stderr
	ask, told := value(server.StdinPipe()), value(server.StdoutPipe())
	must(server.Start())
	bothCPUs := func() (theirs int64) {
		value(fmt.Fprintln(ask))
		value(fmt.Fscanln(told, &theirs))
		return theirs + cpu()
	}
	bothCPUs()

	calls, next := make([]call, callers), client(context.Background())
	for i := range calls {
		calls[i] = next()
	}
	load(calls, 50*time.Millisecond)
	used, start := bothCPUs(), time.Now()
	n := load(calls, 200*time.Millisecond)
	fmt.Printf("%s %.3f %.3f\n", os.Args[2], time.Since(start).Seconds()*1e6/n, float64(bothCPUs()-used)/1e3/n)
	must(ask.Close())
	must(server.Wait())
}
