package fabtests_test

import (
	"context"
	"slices"

	"github.com/weft-fabric/weft/fabric"
	"github.com/weft-fabric/weft/internal/testenv"
	"github.com/weft-fabric/weft/prov/sockets"
)

// faulty is the sockets provider with one fault, which its name says.
type faulty struct {
	fabric.Provider
	fault string
}

func withFault(fault string) fabric.Provider { return faulty{sockets.Provider(), fault} }

func (p faulty) Name() string { return p.fault }

// released is a provider that was written against the first release. If it passes
// on another's capabilities, it claims some that it does not have.
func released(claimsAll bool) fabric.Provider {
	if claimsAll {
		return faulty{testenv.Released(sockets.Provider()), "claims-all"}
	}
	return faulty{testenv.Released(sockets.Provider()), "released"}
}

func (p faulty) Probe(config fabric.DomainConfig) (fabric.Info, error) {
	if p.fault == "claims-all" {
		return sockets.Provider().Probe(config)
	}
	return p.Provider.Probe(config)
}

func (p faulty) Open(config fabric.DomainConfig) (fabric.Domain, error) {
	d, err := p.Provider.Open(config)
	return faultyDomain{d, p.fault}, err
}

type faultyDomain struct {
	fabric.Domain
	fault string
}

func (d faultyDomain) OpenEndpoint(config fabric.EndpointConfig) (fabric.Endpoint, error) {
	if d.fault == "ephemeral" && config.Listen != "" {
		return nil, fabric.ErrNotSupported
	}
	if d.fault == "one-queue" {
		config.RecvCQ = nil
	}
	ep, err := d.Domain.OpenEndpoint(config)
	return &faultyEndpoint{Endpoint: ep, fault: d.fault}, err
}

func (d faultyDomain) Register(buf []byte, config fabric.RegionConfig) (fabric.Region, error) {
	if d.fault == "never-counts" {
		config.Counter = nil
	}
	return d.Domain.Register(buf, config)
}

type faultyEndpoint struct {
	fabric.Endpoint
	fault string
	sends int
	held  func() error // a send that is to follow the next
	kept  [][]byte
}

// Send has the faults of sendBadly at the third message only.
func (e *faultyEndpoint) Send(buf []byte, op fabric.SendOp) error {
	switch e.fault {
	case "forgets-data":
		op.Flags &^= fabric.WithData
	case "ignores-request":
		op.Request = nil
	case "never-refuses":
		_ = e.Endpoint.Send(buf, op) // the fault
		return nil
	}
	if held := e.held; held != nil {
		e.held = nil
		defer func() { _ = held() }() // a refusal would be one more fault to catch
	}
	if e.sends++; e.sends != 3 {
		return e.Endpoint.Send(buf, op)
	}
	return e.sendBadly(buf, op)
}

func (e *faultyEndpoint) sendBadly(buf []byte, op fabric.SendOp) error {
	complete := func() error { return e.Post(fabric.Completion{Op: fabric.OpSend, Context: op.Context, Peer: op.To}) }
	switch e.fault {
	case "drops":
		return complete()
	case "repeats":
		again := op
		again.Flags |= fabric.Quiet
		if err := e.Endpoint.Send(slices.Clone(buf), again); err != nil {
			return err
		}
	case "reorders":
		e.held = func() error { return e.Endpoint.Send(buf, op) }
		return nil
	case "corrupts":
		buf = slices.Clone(buf)
		buf[len(buf)/2] ^= 1
	case "completes-twice":
		if err := complete(); err != nil {
			return err
		}
	case "blocks":
		select {}
	case "panics":
		panic("a fault")
	}
	return e.Endpoint.Send(buf, op)
}

func (e *faultyEndpoint) Recv(buf []byte, op fabric.RecvOp) error {
	switch e.fault {
	case "allocates":
		op.Rest = [][]byte{make([]byte, 1)}
	case "keeps-memory":
		e.kept = append(e.kept, make([]byte, 100))
	case "crashes":
		go panic("a crash")
	}
	return e.Endpoint.Recv(buf, op)
}

func (e *faultyEndpoint) Write(buf []byte, op fabric.RMAOp) error {
	if e.fault == "writes-wrong" && len(buf) > 1 {
		buf = slices.Clone(buf)
		buf[len(buf)-1] = 0
	}
	return e.Endpoint.Write(buf, op)
}

func (e *faultyEndpoint) Atomic(operand []byte, op fabric.AtomicOp) error {
	if e.fault == "unsigned" && op.Type == fabric.Int32 {
		op.Type = fabric.Uint32
	}
	if e.fault == "reads-by-adding" && op.Kind == fabric.AtomicRead {
		op.Kind, operand = fabric.AtomicAdd, make([]byte, len(op.Result))
	}
	return e.Endpoint.Atomic(operand, op)
}

func (e *faultyEndpoint) Flush(ctx context.Context, p fabric.Peer) error {
	if e.fault == "never-flushes" {
		return nil
	}
	return e.Endpoint.Flush(ctx, p)
}

func (e *faultyEndpoint) Register(buf []byte, config fabric.RegionConfig) (fabric.Region, error) {
	region, err := e.Endpoint.Register(buf, config)
	if e.fault == "never-revokes" {
		region = lastingRegion{region}
	}
	return region, err
}

type lastingRegion struct{ fabric.Region }

func (lastingRegion) Close() error { return nil }
