package registry

import (
	"encoding/json"
	"fmt"
	"testing"
)

// A write may have Port beside Ports only for a proxy, which listens on its Port.
func TestOnlyAProxyKeepsItsPortBesidePorts(t *testing.T) {
	for kind, want := range map[string]int{"": 0, "connect-proxy": 21000} {
		stored := fmt.Sprintf(`{"ID":"a","Service":"a","Kind":%q,"Port":21000,
			"Ports":[{"Name":"http","Port":80,"Default":true}]}`, kind)
		e, err := ParseEntry(KindService, []byte(`{"Service":`+stored+`}`))
		if err != nil {
			t.Fatal(err)
		}
		move, repair := (&Unit{Head: e}).ServiceBody(nil), (&Service{Raw: []byte(stored)}).CatalogForm(nil)
		for _, body := range []json.RawMessage{move, repair} {
			var sent Service
			if err := json.Unmarshal(body, &sent); err != nil || sent.Port != want || len(sent.Ports) != 1 {
				t.Errorf("for the kind %q, %s is sent: %v", kind, body, err)
			}
		}
	}
}
