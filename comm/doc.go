// Package comm is the short way to write a parallel program. [Run] finds the launcher and calls
// the program with the world: a [Comm], with ranks, typed messages, collectives, grids and windows.
// [Join] only returns the world, and [RunLocal] runs the ranks as goroutines, for tests.
//
// Start the program with "weft run -n N", mpiexec or srun; package [pmi] lists the ways.
// Without a launcher it is a job of one. Importing comm brings every provider.
//
// The elements of messages and collectives are of any type without pointers.
// The collectives are those of package [coll], which states their rules. A rank
// that fails in one, or that sends to or receives from a rank that is lost,
// revokes the communicator. Calls on every rank then end in [ErrRevoked]
// rather than wait, and the ranks that are left may go on after [Comm.Shrink].
//
// On SIGUSR1 a rank prints what it is waiting for. See also [Config.ReportAfter] and [Config.Profile].
package comm
