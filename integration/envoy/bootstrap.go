package envoy

import (
	"cmp"
	"encoding/json"
	"errors"
	"net"
	"strconv"
)

// Bootstrap is what Envoy takes from its first configuration in order to ask for the rest.
type Bootstrap struct {
	ID, Cluster string
	Metadata    map[string]string
	Token       string
	// Network is tcp or unix.
	Network, Address string
	// Delta is set for the incremental protocol of version 3. Otherwise it is the whole state, of version 2.
	Delta bool
}

type address struct {
	Socket struct {
		Address string `json:"address"`
		Port    int    `json:"port_value"`
	} `json:"socket_address"`
	Pipe struct{ Path string }
}

// staticCluster has Hosts in version 2, and LoadAssignment in version 3.
type staticCluster struct {
	Hosts          []address
	LoadAssignment struct {
		Endpoints []struct {
			LBEndpoints []struct{ Endpoint struct{ Address address } }
		}
	}
}

// ParseBootstrap reads what `consul connect envoy -bootstrap` prints.
func ParseBootstrap(text string) (Bootstrap, error) {
	var file struct {
		Node struct {
			ID, Cluster string
			Metadata    map[string]string
		}
		Static  struct{ Clusters []staticCluster } `json:"static_resources"`
		Dynamic struct {
			ADS struct {
				Type     string `json:"api_type"`
				Services struct {
					Metadata []struct{ Key, Value string } `json:"initial_metadata"`
				} `json:"grpc_services"`
			} `json:"ads_config"`
		} `json:"dynamic_resources"`
	}
	if err := json.Unmarshal([]byte(text), &file); err != nil {
		return Bootstrap{}, err
	}
	ads := file.Dynamic.ADS
	if len(file.Static.Clusters) == 0 || len(ads.Services.Metadata) != 1 {
		return Bootstrap{}, errors.New("the bootstrap has no agent, or no token")
	}
	agent := file.Static.Clusters[0]
	for _, group := range agent.LoadAssignment.Endpoints {
		agent.Hosts = append(agent.Hosts, group.LBEndpoints[0].Endpoint.Address)
	}
	host := agent.Hosts[0]
	b := Bootstrap{
		ID: file.Node.ID, Cluster: file.Node.Cluster, Metadata: file.Node.Metadata,
		Token: ads.Services.Metadata[0].Value, Delta: ads.Type == "DELTA_GRPC", Network: "tcp",
		Address: cmp.Or(host.Pipe.Path, net.JoinHostPort(host.Socket.Address, strconv.Itoa(host.Socket.Port))),
	}
	if host.Pipe.Path != "" {
		b.Network = "unix"
	}
	return b, nil
}

// node returns the message by which a proxy says who it is.
func (b Bootstrap) node() message {
	var metadata message
	for key, value := range b.Metadata {
		metadata = metadata.with(1, message{}.withText(1, key).with(2, message{}.withText(3, value)))
	}
	return message{}.withText(1, b.ID).withText(2, b.Cluster).with(3, metadata)
}
