// Package coll runs collective operations, with MPI's semantics, on a [Group]
// of endpoints of any provider. Package comm makes the groups for a job that a
// launcher started.
//
// Every member calls the same collectives in the same order, with the same
// count, element type, root and [Op]. Each collective has a blocking form, such
// as [Allreduce], and one that ends in a completion, such as [StartAllreduce].
// Any number may be in flight. Those of one group run in the order in which
// they were started, and groups are independent. Any collective may wait for
// the other members to start it. One with a root waits only for what it needs,
// so a broadcast's root runs ahead of the others, by a bounded number of calls.
//
// Elements may be of any type without pointers: numbers, bool, and arrays and structs of those.
// Strings, slices, maps and interfaces hold pointers, and give [fabric.ErrInvalid]. Numbers and
// bools agree if their kinds do. Other types must also have the same name and fields. Elements
// travel in the host's own byte order, so all members must have the same.
//
// Buffers belong to the collective until it ends. They must not overlap, except
// in the way that each function describes as in place.
//
// # Failure
//
// A member whose collective fails revokes the group, so that no other waits for
// it. The causes are a wrong argument, a member that is lost or has left, a context that ends, and
// members that disagree ([ErrMismatch]). That collective and all later ones
// then end in an error that matches [ErrRevoked] and the cause, and leave their
// results undefined. Only a member whose own result is right may still succeed
// in the one that failed, or in those with a root that follow it.
package coll
