//go:build verbs && cgo

package ibv

// #cgo LDFLAGS: -ldl
// #include "shim.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"unsafe"
)

// Load loads the libraries. It must succeed before any other call.
var Load = sync.OnceValue(func() error {
	why := C.weft_load()
	if why == nil {
		return nil
	}
	defer C.free(unsafe.Pointer(why))
	return errors.New(C.GoString(why))
})

// failed is the error of a call that reports through errno.
func failed(call string, errno error) error {
	return fmt.Errorf("%s: %w", call, cmp.Or(errno, error(syscall.EIO)))
}

// check is the error of a call that returns 0 or an error number. Some drivers negate it.
func check(call string, result C.int) error {
	if result == 0 {
		return nil
	}
	return failed(call, syscall.Errno(max(result, -result)))
}

// A Device is what an adapter reports about itself.
type Device struct {
	Name  string
	Ports []Port
	// IWARP devices tie a queue pair to its connection. Those that are neither that
	// nor like InfiniBand, such as EFA, have no Connections at all.
	Connections, IWARP bool
	Atomics, Windows   bool
	// Shifts says that memory can be registered at any address of the device's.
	Shifts                  bool
	MaxQPs                  int
	MaxRequests             int // in a send queue or a receive queue
	MaxCQ, Vectors          int
	MaxReadsOut, MaxReadsIn int // reads and atomics in flight on a queue pair
}

const vmware = 0x15ad

// A Port is one of a device's ports.
type Port struct {
	Number           int
	Active, Ethernet bool
	State            string
	MTU, MaxTransfer int
}

func eachDevice(visit func(name string, d *C.struct_ibv_device)) {
	var n C.int
	list := C.weft_ibv_get_device_list(&n)
	if list == nil {
		return // The kernel has no RDMA support loaded.
	}
	defer C.weft_ibv_free_device_list(list)
	for _, d := range unsafe.Slice(list, n) {
		visit(C.GoString(C.weft_ibv_get_device_name(d)), d)
	}
}

// Names lists the devices, whether or not this process may open them.
func Names() (names []string) {
	eachDevice(func(name string, _ *C.struct_ibv_device) { names = append(names, name) })
	return names
}

// Devices describes the devices that the connection manager can use. librdmacm
// keeps two descriptors for each until the process ends.
func Devices() ([]Device, error) {
	var n C.int
	list, errno := C.weft_rdma_get_devices(&n)
	if list == nil {
		return nil, failed("rdma_get_devices", errno)
	}
	defer C.weft_rdma_free_devices(list)
	var devices []Device
	for _, c := range unsafe.Slice(list, n) {
		var a C.struct_ibv_device_attr
		if C.weft_ibv_query_device(c, &a) != 0 {
			continue // It is being removed.
		}
		d := Device{
			Name:  C.GoString(C.weft_ibv_get_device_name(c.device)),
			IWARP: c.device.transport_type == C.IBV_TRANSPORT_IWARP, Atomics: a.atomic_cap != C.IBV_ATOMIC_NONE,
			Windows: a.device_cap_flags&C.IBV_DEVICE_MEM_WINDOW != 0 && a.max_mw > 0,
			MaxQPs:  int(a.max_qp), MaxRequests: int(a.max_qp_wr), MaxCQ: int(a.max_cqe), Vectors: int(c.num_comp_vectors),
			MaxReadsOut: int(a.max_qp_init_rd_atom), MaxReadsIn: int(a.max_qp_rd_atom),
		}
		d.Connections = d.IWARP || c.device.transport_type == C.IBV_TRANSPORT_IB
		d.Shifts = !d.IWARP && a.vendor_id != vmware // siw and pvrdma ignore the address that they are given.
		if Mimic.Edit != nil {
			Mimic.Edit(&d)
		}
		for number := range int(a.phys_port_cnt) {
			d.Ports = append(d.Ports, queryPort(c, number+1))
		}
		devices = append(devices, d)
	}
	return devices, nil
}

func queryPort(c *C.struct_ibv_context, number int) Port {
	var a C.struct_ibv_port_attr
	if err := check("ibv_query_port", C.weft_ibv_query_port(c, C.uint8_t(number), &a)); err != nil {
		return Port{Number: number, State: "unknown (" + err.Error() + ")"}
	}
	return Port{
		Number: number, Active: a.state == C.IBV_PORT_ACTIVE, Ethernet: a.link_layer == C.IBV_LINK_LAYER_ETHERNET,
		State: C.GoString(C.weft_ibv_port_state_str(a.state)), MTU: 128 << a.active_mtu, MaxTransfer: int(a.max_msg_sz),
	}
}

// A Context is an open device, with one protection domain. It is safe for concurrent
// use. Its asynchronous events are its own, and their descriptor does not block.
type Context struct {
	c      *C.struct_ibv_context
	pd     *C.struct_ibv_pd
	device Device
}

// Open opens a device.
func Open(device Device) (*Context, error) {
	c := &Context{device: device}
	errno := error(syscall.ENODEV)
	eachDevice(func(found string, d *C.struct_ibv_device) {
		if found == device.Name {
			c.c, errno = C.weft_ibv_open_device(d)
		}
	})
	if c.c == nil {
		return nil, failed("ibv_open_device", errno)
	}
	if c.pd, errno = C.weft_ibv_alloc_pd(c.c); c.pd == nil {
		return nil, errors.Join(failed("ibv_alloc_pd", errno), c.Close())
	}
	if err := syscall.SetNonblock(c.EventFD(), true); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Close comes after all that was made in c is destroyed.
func (c *Context) Close() (err error) {
	if c.pd != nil {
		err = check("ibv_dealloc_pd", C.weft_ibv_dealloc_pd(c.pd))
	}
	if result, errno := C.weft_ibv_close_device(c.c); result != 0 {
		err = errors.Join(err, failed("ibv_close_device", errno))
	}
	return err
}

// Port describes a port as it is now.
func (c *Context) Port(number int) Port { return queryPort(c.c, number) }

// EventFD is readable while NextEvent has an event.
func (c *Context) EventFD() int { return int(c.c.async_fd) }

// An Event is an asynchronous event. The owner of a queue pair that breaks learns of
// that from its completions.
type Event struct {
	Fatal bool // the device or a CQ has failed
	Text  string
}

// NextEvent takes an event and acknowledges it.
func (c *Context) NextEvent() (Event, bool) {
	var raw C.struct_ibv_async_event
	if C.weft_ibv_get_async_event(c.c, &raw) != 0 {
		return Event{}, false
	}
	defer C.weft_ibv_ack_async_event(&raw)
	return Event{
		Fatal: raw.event_type == C.IBV_EVENT_DEVICE_FATAL || raw.event_type == C.IBV_EVENT_CQ_ERR,
		Text:  C.GoString(C.weft_ibv_event_type_str(raw.event_type)),
	}, true
}
