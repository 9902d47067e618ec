package stream

import "crypto/tls"

// TLS describes the encryption of the link that carries the connection, and is nil if that has
// none. Its VerifiedChains say who the peer is. It is shared, so do not change it.
func (c *Conn) TLS() *tls.ConnectionState { return c.tls }

// SetKeys replaces [Config.Key] for later dials and, on a host:port, for dialers. There up to three
// other keys admit too, for as long as dialers may have them. Connections that are open stay so.
func (m *Mux) SetKeys(key string, others ...string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ep.Name().Parts().WellKnown != "" {
		if err := m.ep.SetKeys(key, others...); err != nil {
			return opError("set keys", nil, nil, err)
		}
	}
	m.cfg.Key = key
	return nil
}

func (m *Mux) key() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.cfg.Key
}
