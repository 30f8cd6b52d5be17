package definitions

// These structs are read from a file by their field names and alias tags, and
// marshal as the agent's API expects. What is not set is left out, because an
// agent refuses a key that it does not know.

type document struct {
	Service, Services []service
	Check, Checks     []check
}

// opaque is configuration that Consul passes on to a proxy.
type opaque map[string]any

type service struct {
	located
	Kind              string             `json:",omitempty"`
	ID                string             `json:",omitempty"`
	Name              string             `json:",omitempty"`
	Namespace         string             `json:",omitempty"`
	Partition         string             `json:",omitempty"`
	Tags              []string           `json:",omitempty"`
	Address           string             `json:",omitempty"`
	Port              int                `json:",omitempty"`
	Ports             []namedPort        `json:",omitempty"`
	SocketPath        string             `json:",omitempty"`
	TaggedAddresses   map[string]address `json:",omitempty"`
	Meta              map[string]string  `json:",omitempty"`
	Locality          *locality          `json:",omitempty"`
	Weights           *weights           `json:",omitempty"`
	EnableTagOverride bool               `json:",omitempty"`
	Proxy             *proxy             `json:",omitempty"`
	Connect           *connect           `json:",omitempty"`
	Checks            []check            `json:",omitempty"`
	Check             []check            `json:"-"` // sent at the end of Checks
	Token             inlineToken        `json:"-"`
}

type namedPort struct {
	Name    string `json:",omitempty"`
	Port    int    `json:",omitempty"`
	Default bool   `json:",omitempty"`
}

type address struct {
	Address string `json:",omitempty"`
	Port    int    `json:",omitempty"`
}

type locality struct {
	Region string `json:",omitempty"`
	Zone   string `json:",omitempty"`
}

type weights struct{ Passing, Warning *int }

type connect struct {
	Native         bool     `json:",omitempty"`
	SidecarService *service `json:",omitempty"`
}

type proxy struct {
	DestinationServiceName string            `json:",omitempty"`
	DestinationServiceID   string            `json:",omitempty"`
	LocalServiceAddress    string            `json:",omitempty"`
	LocalServicePort       int               `json:",omitempty"`
	LocalServiceSocketPath string            `json:",omitempty"`
	Mode                   string            `json:",omitempty"`
	TransparentProxy       *transparentProxy `json:",omitempty"`
	Config                 opaque            `json:",omitempty"`
	Upstreams              []upstream        `json:",omitempty"`
	MeshGateway            *meshGateway      `json:",omitempty"`
	Expose                 *expose           `json:",omitempty"`
}

type transparentProxy struct {
	OutboundListenerPort int  `json:",omitempty"`
	DialedDirectly       bool `json:",omitempty"`
}

type upstream struct {
	DestinationType      string       `json:",omitempty"`
	DestinationNamespace string       `json:",omitempty"`
	DestinationPartition string       `json:",omitempty"`
	DestinationPeer      string       `json:",omitempty"`
	DestinationName      string       `json:",omitempty"`
	Datacenter           string       `json:",omitempty"`
	LocalBindAddress     string       `json:",omitempty"`
	LocalBindPort        int          `json:",omitempty"`
	LocalBindSocketPath  string       `json:",omitempty"`
	LocalBindSocketMode  string       `json:",omitempty"`
	Config               opaque       `json:",omitempty"`
	MeshGateway          *meshGateway `json:",omitempty"`
}

type meshGateway struct {
	Mode string `json:",omitempty"`
}

type expose struct {
	Checks bool         `json:",omitempty"`
	Paths  []exposePath `json:",omitempty"`
	Port   int          `json:"-"` // Consul takes it in a file, and ignores it
}

type exposePath struct {
	Path          string `json:",omitempty"`
	Protocol      string `json:",omitempty"`
	ListenerPort  int    `json:",omitempty"`
	LocalPathPort int    `json:",omitempty"`
}

type check struct {
	located
	// The API wants ID of a check on its own, and CheckID inside a service.
	ID        string      `json:",omitempty"`
	CheckID   string      `json:",omitempty"`
	Name      string      `json:",omitempty"`
	Namespace string      `json:",omitempty"`
	Partition string      `json:",omitempty"`
	ServiceID string      `json:",omitempty"`
	Notes     string      `json:",omitempty"`
	Status    string      `json:",omitempty"`
	Token     inlineToken `json:"-"`

	ScriptArgs        []string            `json:",omitempty" alias:"args"`
	DockerContainerID string              `json:",omitempty"`
	Shell             string              `json:",omitempty"`
	HTTP              string              `json:",omitempty"`
	Method            string              `json:",omitempty"`
	Header            map[string][]string `json:",omitempty"`
	Body              string              `json:",omitempty"`
	DisableRedirects  bool                `json:",omitempty"`
	TCP               string              `json:",omitempty"`
	TCPUseTLS         bool                `json:",omitempty"`
	UDP               string              `json:",omitempty"`
	GRPC              string              `json:",omitempty"`
	GRPCUseTLS        bool                `json:",omitempty"`
	H2PING            string              `json:",omitempty"`
	H2PingUseTLS      *bool               `json:",omitempty"` // true if not set
	OSService         string              `json:",omitempty"`
	TLSServerName     string              `json:",omitempty"`
	TLSSkipVerify     bool                `json:",omitempty"`
	AliasNode         string              `json:",omitempty"`
	AliasService      string              `json:",omitempty"`

	Interval                       duration `json:",omitempty"`
	Timeout                        duration `json:",omitempty"`
	TTL                            duration `json:",omitempty"`
	DeregisterCriticalServiceAfter duration `json:",omitempty"`
	SuccessBeforePassing           int      `json:",omitempty"`
	FailuresBeforeWarning          int      `json:",omitempty"`
	FailuresBeforeCritical         int      `json:",omitempty"`
	OutputMaxSize                  *int     `json:",omitempty"`
}
