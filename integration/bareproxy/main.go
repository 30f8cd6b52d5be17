// Command bareproxy is the standard library's reverse proxy and nothing more. As
// the baseline of the gateway's benchmark, it shows what any process between a
// caller and Consul costs on the machine.
//
//	bareproxy LISTEN-ADDRESS UPSTREAM-ADDRESS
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
	if len(os.Args) != 3 {
		log.Fatal("usage: bareproxy LISTEN-ADDRESS UPSTREAM-ADDRESS")
	}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: os.Args[2]})
	server := http.Server{Addr: os.Args[1], Handler: proxy, ReadHeaderTimeout: 10 * time.Second}
	log.Fatal(server.ListenAndServe())
}
