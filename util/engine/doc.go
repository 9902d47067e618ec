// Package engine turns a transport, which moves bytes over one medium, into a
// whole provider. It owns matching, the eager and rendezvous protocols, credits,
// admission, cancellation, peer failure, completion queues, counters, progress,
// and remote access in software.
//
// A transport implements four small interfaces: [Transport], [Device] for each
// domain, [Port] for each endpoint, and [Link] for each connection. A link is a
// reliable, ordered stream of bytes, which the medium may cut anywhere. These
// four never gain a method. Anything more is an optional interface: [Admitter],
// [Framer], [Holder], [Tracker], [Offerer], [Revoker], [Mover], [Stopper], [Registrar],
// [BarrierPort], [DatagramDevice], [Backlogger], [Locator], [Relistener] and [Reporter].
// A medium with no connections of its own can use another's, by [Host.Borrow].
//
// # Calls and upcalls
//
// The engine calls a port, its links, its watchers and its timers under one lock,
// so they need none of their own. No call may block. A Device is shared by
// endpoints, and must be safe for concurrent use.
//
// The transport calls back through [Conn], [Transfer] and [Host.Accept]. It may
// do so only from inside Port.Poll, a [Watcher] or a [Timer], and it may end a
// transfer from inside Mover.Start too. So a failure that Send finds is kept for
// the next poll. From inside an upcall the engine may call Send, SendFrame, Admit,
// Held, Outstanding, Offer, Retract, Start and Stop, but never Dial, Shutdown or Close.
//
// # Reading the engine
//
// A small message passes through three files: send.go, receive.go and operation.go,
// which also draws the states of an operation. link.go and conn.go draw those of a link
// and a connection. docs/architecture.md has the words, and a map of the other files.
//
// # Locks
//
// One lock, that of a progress.Loop, guards a completion queue, its endpoints, and all
// that they hold: links, operations, requests and counters. Two queues that serve one
// endpoint share a loop. A function whose comment does not say otherwise runs under
// that lock, which is taken on the way in from a method of fabric. The build tag
// weftcheck asserts that it is held. It is free while a handler runs or a caller sleeps.
//
// Two locks may be taken before it, in this order:
//
//  1. domain.mu, to open and close things. Only its holder may lock two loops at once.
//  2. endpoint.registering, which keeps the ports open while a device registers memory.
//
// Five may be taken under it, and each guards only its own fields: those of
// addressVector, address.Vector, memory.Table, route.Memory and domainCounter. That of
// an endpoint's triggers comes last of all.
package engine
