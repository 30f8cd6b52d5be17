package consul

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"

	"regkeep/tokens/secret"
)

// blockedAnswer is how an agent answers a request that http_config.block_endpoints covers.
const blockedAnswer = "Endpoint is blocked by agent configuration"

// blocked is the error for a path. A reload of the agent does not change the list.
func blocked(path string) error {
	return secret.Explained(fmt.Errorf("%w, %s; take what covers it out of http_config.block_endpoints, "+
		"and restart Consul", ErrBlocked, path))
}

// checkBlocked turns that answer into an error here, where the path is known.
func checkBlocked(req *http.Request, resp *http.Response) (*http.Response, error) {
	if resp.StatusCode != http.StatusForbidden {
		return resp, nil
	}
	body := bufio.NewReader(resp.Body)
	if start, _ := body.Peek(len(blockedAnswer)); string(start) == blockedAnswer {
		_ = resp.Body.Close()
		_, path, _ := strings.Cut(req.URL.EscapedPath(), "/v1/") // the address may have a prefix
		return nil, blocked("/v1/" + path)
	}
	resp.Body = struct {
		io.Reader
		io.Closer
	}{body, resp.Body}
	return resp, nil
}
