// Command bareproxy is the standard library's reverse proxy and nothing more. As
// the baseline of the gateway's benchmark, it shows what any process between a
// caller and Consul costs on the machine.
//
//	bareproxy LISTEN-ADDRESS UPSTREAM-ADDRESS [grpc]
package main

import (
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"time"
)

func main() {
	if len(os.Args) < 3 {
		log.Fatal("usage: bareproxy LISTEN-ADDRESS UPSTREAM-ADDRESS [grpc]")
	}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: os.Args[2]})
	server := http.Server{Addr: os.Args[1], Handler: proxy, ReadHeaderTimeout: 10 * time.Second}
	if len(os.Args) > 3 {
		server.Protocols = new(http.Protocols)
		server.Protocols.SetUnencryptedHTTP2(true)
		proxy.Transport = &http.Transport{Protocols: server.Protocols}
	}
	log.Fatal(server.ListenAndServe())
}
