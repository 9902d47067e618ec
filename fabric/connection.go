package fabric

// A Connector is the part of an [Endpoint] that makes and ends connections. It needs
// [Connected], and an endpoint that was opened with [EndpointConfig.Connected].
//
// A connection is one life of one link, under a handle of its own, which every post takes as
// it would any [Peer]. It never dials again. Posts wait until it is made, and fail with
// [ErrPeerLost] from its end on. Messages that had arrived can still be received.
//
// Its events are completions in the endpoint's CQ, with the handle as their Peer:
// [OpConnectRequest], [OpConnect] and [OpShutdown]. Like a descriptor, the handle
// lasts until it is given back, by Shutdown or Reject.
//
// Private data has up to [Limits.PrivateData] bytes, and is copied by the call.
type Connector interface {
	// Connect asks the endpoint that was inserted as listener for a new connection. One
	// OpConnect follows, however long the listener takes. It does not block, and gives
	// [ErrAgain] while the CQ is full.
	Connect(listener Peer, private []byte) (Peer, error)
	// Accept says yes to an OpConnectRequest. One OpConnect follows, which fails if the dialer has left.
	Accept(conn Peer, private []byte) error
	// Reject says no, and frees the handle. The dialer's OpConnect fails with [ErrRejected].
	Reject(conn Peer, private []byte) error
	// PrivateData returns what the other side gave to Connect, Accept or Reject.
	PrivateData(conn Peer) ([]byte, error)
	// Shutdown ends a connection in any state, as [Endpoint.Disconnect] does. It also drops
	// the unreceived messages, and frees the handle.
	Shutdown(conn Peer) error
}
