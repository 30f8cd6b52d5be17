package nomad

import (
	"context"
	"net/http"
	"strings"
	"time"
)

// Now returns the time by the clock of the Nomad agent that answers. It is zero if that does not say.
func (c *Client) Now(ctx context.Context) time.Time {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	url := strings.TrimSuffix(c.api.Address(), "/") + "/v1/status/leader"
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return time.Time{}
	}
	response, err := c.api.Raw().Do(request)
	if err != nil {
		return time.Time{}
	}
	defer func() { _ = response.Body.Close() }()
	now, _ := http.ParseTime(response.Header.Get("Date"))
	return now
}
