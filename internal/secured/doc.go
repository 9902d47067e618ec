// Package secured tests encryption through the public API, over real sockets and through
// proxies that misbehave. It has only tests.
package secured
