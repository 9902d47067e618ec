// Package fi is the part of libfabric that the ofi transport uses: reliable datagram
// endpoints, with sends, receives, reads and writes. It needs cgo and the build tag ofi, and
// loads the library at its first use.
package fi
