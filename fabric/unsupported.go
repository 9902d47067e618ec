package fabric

import "context"

// An implementation embeds one of these types, so that it still compiles when
// the interface gains a method. Each method does nothing, and answers
// ErrNotSupported if it can return an error.

func unsupported(op string) error { return &OpError{Op: op, Err: ErrNotSupported} }

// UnsupportedProvider is the [Provider] that supports nothing.
type UnsupportedProvider struct{}

var _ Provider = UnsupportedProvider{}

func (UnsupportedProvider) embedsUnsupportedProvider() {}

func (UnsupportedProvider) Name() string                      { return "" }
func (UnsupportedProvider) Probe(DomainConfig) (Info, error)  { return Info{}, unsupported("Probe") }
func (UnsupportedProvider) Open(DomainConfig) (Domain, error) { return nil, unsupported("Open") }

// UnsupportedDomain is the [Domain] that supports nothing.
type UnsupportedDomain struct{}

var _ Domain = UnsupportedDomain{}

func (UnsupportedDomain) embedsUnsupportedDomain() {}

func (UnsupportedDomain) OpenCQ(CQConfig) (CQ, error) { return nil, unsupported("OpenCQ") }
func (UnsupportedDomain) OpenAddressVector() (AddressVector, error) {
	return nil, unsupported("OpenAddressVector")
}
func (UnsupportedDomain) OpenEndpoint(EndpointConfig) (Endpoint, error) {
	return nil, unsupported("OpenEndpoint")
}
func (UnsupportedDomain) OpenCounter() (Counter, error) { return nil, unsupported("OpenCounter") }
func (UnsupportedDomain) Register([]byte, RegionConfig) (Region, error) {
	return nil, unsupported("Register")
}
func (UnsupportedDomain) Close() error { return unsupported("Close") }

// UnsupportedAddressVector is the [AddressVector] that supports nothing.
type UnsupportedAddressVector struct{}

var _ AddressVector = UnsupportedAddressVector{}

func (UnsupportedAddressVector) embedsUnsupportedAddressVector() {}

func (UnsupportedAddressVector) Insert(Name) (Peer, error) { return AnyPeer, unsupported("Insert") }
func (UnsupportedAddressVector) InsertAll([]Name) ([]Peer, error) {
	return nil, unsupported("InsertAll")
}
func (UnsupportedAddressVector) InsertContext(context.Context, ...Name) ([]Peer, error) {
	return nil, unsupported("InsertContext")
}
func (UnsupportedAddressVector) Remove(Peer) error         { return unsupported("Remove") }
func (UnsupportedAddressVector) Lookup(Peer) (Name, error) { return Name{}, unsupported("Lookup") }
func (UnsupportedAddressVector) Close() error              { return unsupported("Close") }

// UnsupportedCQ is the [CQ] that supports nothing.
type UnsupportedCQ struct{}

var _ CQ = UnsupportedCQ{}

func (UnsupportedCQ) embedsUnsupportedCQ() {}

func (UnsupportedCQ) Read([]Completion) (int, error)                  { return 0, unsupported("Read") }
func (UnsupportedCQ) Wait(context.Context, []Completion) (int, error) { return 0, unsupported("Wait") }
func (UnsupportedCQ) Descriptor() (int, error)                        { return -1, unsupported("Descriptor") }
func (UnsupportedCQ) Arm() (bool, error)                              { return false, unsupported("Arm") }
func (UnsupportedCQ) Close() error                                    { return unsupported("Close") }

// UnsupportedCounter is the [Counter] that supports nothing.
type UnsupportedCounter struct{}

var _ Counter = UnsupportedCounter{}

func (UnsupportedCounter) embedsUnsupportedCounter() {}

func (UnsupportedCounter) Value() (successes, errors uint64)  { return 0, 0 }
func (UnsupportedCounter) Add(uint64)                         {}
func (UnsupportedCounter) Wait(context.Context, uint64) error { return unsupported("Wait") }
func (UnsupportedCounter) TakeErrors() (uint64, error)        { return 0, unsupported("TakeErrors") }
func (UnsupportedCounter) Close() error                       { return unsupported("Close") }

// UnsupportedRequest is the [Request] that supports nothing.
type UnsupportedRequest struct{}

var _ Request = UnsupportedRequest{}

func (UnsupportedRequest) embedsUnsupportedRequest() {}

func (UnsupportedRequest) Wait(context.Context) ([]Completion, error) {
	return nil, unsupported("Wait")
}
func (UnsupportedRequest) Await(context.Context) error        { return unsupported("Await") }
func (UnsupportedRequest) Done() bool                         { return true }
func (UnsupportedRequest) Ended(to []Completion) []Completion { return to }
func (UnsupportedRequest) Cancel()                            {}
func (UnsupportedRequest) Notify(uint64)                      {}

// UnsupportedChannel is the [Channel] that supports nothing.
type UnsupportedChannel struct{}

var _ Channel = UnsupportedChannel{}

func (UnsupportedChannel) embedsUnsupportedChannel() {}

func (UnsupportedChannel) Send([]byte, SendOp) error { return unsupported("Send") }
func (UnsupportedChannel) Recv([]byte, RecvOp) error { return unsupported("Recv") }
func (UnsupportedChannel) Peek(RecvOp) (Message, bool, error) {
	return Message{}, false, unsupported("Peek")
}
func (UnsupportedChannel) Cancel(uint64) error           { return unsupported("Cancel") }
func (UnsupportedChannel) Read([]byte, RMAOp) error      { return unsupported("Read") }
func (UnsupportedChannel) Write([]byte, RMAOp) error     { return unsupported("Write") }
func (UnsupportedChannel) Atomic([]byte, AtomicOp) error { return unsupported("Atomic") }
func (UnsupportedChannel) NewRequest() (Request, error)  { return nil, unsupported("NewRequest") }
func (UnsupportedChannel) Post(Completion) error         { return unsupported("Post") }
func (UnsupportedChannel) Close() error                  { return unsupported("Close") }

func (UnsupportedChannel) SendAfter(Trigger, []byte, SendOp) error { return unsupported("SendAfter") }
func (UnsupportedChannel) ReadAfter(Trigger, []byte, RMAOp) error  { return unsupported("ReadAfter") }
func (UnsupportedChannel) WriteAfter(Trigger, []byte, RMAOp) error { return unsupported("WriteAfter") }
func (UnsupportedChannel) AddAfter(Trigger, uint64, AddOp) error   { return unsupported("AddAfter") }
func (UnsupportedChannel) AtomicAfter(Trigger, []byte, AtomicOp) error {
	return unsupported("AtomicAfter")
}

// UnsupportedEndpoint is the [Endpoint] that supports nothing.
type UnsupportedEndpoint struct{ UnsupportedChannel }

var _ Endpoint = UnsupportedEndpoint{}

func (UnsupportedEndpoint) embedsUnsupportedEndpoint() {}

func (UnsupportedEndpoint) Name() Name                      { return Name{} }
func (UnsupportedEndpoint) SetKeys(string, ...string) error { return unsupported("SetKeys") }
func (UnsupportedEndpoint) OpenChannel(ChannelConfig) (Channel, error) {
	return nil, unsupported("OpenChannel")
}
func (UnsupportedEndpoint) OpenCounter() (Counter, error) { return nil, unsupported("OpenCounter") }
func (UnsupportedEndpoint) Register([]byte, RegionConfig) (Region, error) {
	return nil, unsupported("Register")
}
func (UnsupportedEndpoint) Progress() error                   { return unsupported("Progress") }
func (UnsupportedEndpoint) Flush(context.Context, Peer) error { return unsupported("Flush") }
func (UnsupportedEndpoint) Disconnect(Peer) error             { return unsupported("Disconnect") }
func (UnsupportedEndpoint) PeerInfo(Peer) (PeerInfo, error) {
	return PeerInfo{}, unsupported("PeerInfo")
}
func (UnsupportedEndpoint) Join(Name) (Peer, error) { return AnyPeer, unsupported("Join") }
func (UnsupportedEndpoint) Leave(Peer) error        { return unsupported("Leave") }
func (UnsupportedEndpoint) Stats() Stats            { return Stats{} }
func (UnsupportedEndpoint) PeerStats() []PeerStats  { return nil }
func (UnsupportedEndpoint) SetListening(bool) error { return unsupported("SetListening") }

func (UnsupportedEndpoint) Connect(Peer, []byte) (Peer, error) {
	return AnyPeer, unsupported("Connect")
}
func (UnsupportedEndpoint) Accept(Peer, []byte) error        { return unsupported("Accept") }
func (UnsupportedEndpoint) Reject(Peer, []byte) error        { return unsupported("Reject") }
func (UnsupportedEndpoint) PrivateData(Peer) ([]byte, error) { return nil, unsupported("PrivateData") }
func (UnsupportedEndpoint) Shutdown(Peer) error              { return unsupported("Shutdown") }

// UnsupportedRegion is the [Region] that supports nothing.
type UnsupportedRegion struct{}

var _ Region = UnsupportedRegion{}

func (UnsupportedRegion) embedsUnsupportedRegion() {}

func (UnsupportedRegion) Handle() Handle { return Handle{} }
func (UnsupportedRegion) Close() error   { return unsupported("Close") }

// UnsupportedBarrier is the [Barrier] that supports nothing.
type UnsupportedBarrier struct{}

var _ Barrier = UnsupportedBarrier{}

func (UnsupportedBarrier) embedsUnsupportedBarrier() {}

func (UnsupportedBarrier) Start(uint64) error     { return unsupported("Start") }
func (UnsupportedBarrier) Absent() ([]int, error) { return nil, unsupported("Absent") }
func (UnsupportedBarrier) Close() error           { return unsupported("Close") }

// UnsupportedOffload is the [Offload] that supports nothing.
type UnsupportedOffload struct{}

var _ Offload = UnsupportedOffload{}

func (UnsupportedOffload) embedsUnsupportedOffload() {}

func (UnsupportedOffload) Start(Collective) error { return unsupported("Start") }
func (UnsupportedOffload) Advance([]Completion) (Advanced, error) {
	return OffloadEnded, unsupported("Advance")
}
func (UnsupportedOffload) Close() error { return unsupported("Close") }
