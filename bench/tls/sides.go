package main

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"time"

	"github.com/weft-fabric/weft/fabric"
	_ "github.com/weft-fabric/weft/prov/sockets"
)

// weftChannel has default settings, and one blocking call at a time, as a net.Conn does.
type weftChannel struct {
	ep   fabric.Endpoint
	av   fabric.AddressVector
	cq   fabric.CQ
	peer fabric.Peer
	done [1]fabric.Completion
}

func openWeft() (*weftChannel, error) {
	infos, err := fabric.Discover(fabric.Hints{Provider: "sockets", Config: fabric.DomainConfig{Encrypt: true, Interface: "lo"}})
	if err != nil {
		return nil, err
	}
	domain, err := infos[0].Open()
	if err != nil {
		return nil, err
	}
	w := new(weftChannel)
	if w.cq, err = domain.OpenCQ(fabric.CQConfig{}); err != nil {
		return nil, err
	}
	if w.av, err = domain.OpenAddressVector(); err != nil {
		return nil, err
	}
	w.ep, err = domain.OpenEndpoint(fabric.EndpointConfig{CQ: w.cq, Addresses: w.av})
	return w, err
}

func listenWeft(tell func(string)) (channel, error) {
	w, err := openWeft()
	if err != nil {
		return nil, err
	}
	text, err := w.ep.Name().MarshalText()
	tell(string(text))
	if err == nil {
		err = w.recv(nil)
	}
	w.peer = w.done[0].Peer
	return w, err
}

func dialWeft(address string) (channel, error) {
	name, err := fabric.ParseName(address)
	if err != nil {
		return nil, err
	}
	w, err := openWeft()
	if err != nil {
		return nil, err
	}
	if w.peer, err = w.av.Insert(name); err != nil {
		return nil, err
	}
	if err := w.send(nil); err != nil {
		return nil, err
	}
	if link, err := w.ep.PeerInfo(w.peer); link.TLS == nil {
		return nil, errors.Join(errors.New("the link is not encrypted"), err)
	}
	return w, nil
}

func (w *weftChannel) send(b []byte) error { return w.wait(w.ep.Send(b, fabric.SendOp{To: w.peer})) }
func (w *weftChannel) recv(b []byte) error { return w.wait(w.ep.Recv(b, fabric.RecvOp{From: w.peer})) }

func (w *weftChannel) wait(posted error) error {
	if posted != nil {
		return posted
	}
	if _, err := w.cq.Wait(context.Background(), w.done[:]); err != nil {
		return err
	}
	return w.done[0].Err
}

type tlsChannel struct{ net.Conn }

func (c tlsChannel) send(b []byte) error {
	_, err := c.Write(b)
	return err
}

func (c tlsChannel) recv(b []byte) error {
	_, err := io.ReadFull(c, b)
	return err
}

func listenTLS(tell func(string)) (channel, error) {
	public, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	if err != nil {
		return nil, err
	}
	l, err := tls.Listen("tcp", "127.0.0.1:0", &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}})
	if err != nil {
		return nil, err
	}
	tell(l.Addr().String())
	conn, err := l.Accept()
	return tlsChannel{conn}, err
}

func dialTLS(address string) (channel, error) {
	conn, err := tls.Dial("tcp", address, &tls.Config{InsecureSkipVerify: true, MinVersion: tls.VersionTLS13}) // the handshake is not measured
	return tlsChannel{conn}, err
}
