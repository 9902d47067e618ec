package fabric

// A Joiner is the part of an [Endpoint] that belongs to multicast groups. It needs
// [Multicast], and an endpoint that was opened with [EndpointConfig.Datagram].
type Joiner interface {
	// Join inserts a group's name, such as that of "239.1.2.3:7000", and has the endpoint
	// receive what is sent to it, its own sends included. Their completions name the sender.
	// With [Name.WithKey], it receives only from senders that have the same key.
	// To send to a group, an Insert is enough. Joining twice gives [ErrBusy].
	Join(group Name) (Peer, error)
	// Leave undoes Join, and its insert. What has arrived can still be received.
	Leave(group Peer) error
}
