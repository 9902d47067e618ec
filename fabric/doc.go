// Package fabric holds weft's interfaces, addresses and errors, and the
// registry of providers.
//
// A program imports a provider, finds it with [Discover] and opens a [Domain].
// There it opens a completion queue ([CQ]), an [AddressVector] and an
// [Endpoint]. It gives the endpoint's [Name] to its peers by any means, inserts
// theirs, posts operations, and reads their completions. Or it names a [Request]
// in its posts, and waits for that.
//
// A post never blocks. It is either refused with an error, and did nothing, or
// accepted, and ends exactly once. The buffers of an accepted operation belong
// to the library until it ends. Lists of buffers are copied by the post.
//
// Everything is safe for use from many goroutines, unless the caller gives that
// up with [CQConfig.SingleGoroutine].
//
// The interfaces will gain methods. An implementation must embed the matching
// Unsupported type, such as [UnsupportedEndpoint], or another implementation, and
// so keeps compiling.
package fabric
