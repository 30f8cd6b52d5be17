services = [
  {
    name        = "socket"
    socket_path = "/run/example/app.sock"
    checks = [
      {
        http                     = "http://@PROBE@/@SIDE@/redirect"
        disable_redirects        = true
        tls_server_name          = "app.example.com"
        interval                 = "1s"
        failures_before_warning  = 1
        failures_before_critical = 2
      },
      { tcp = "@HOST@:1", tcp_use_tls = true, interval = "1h" },
      { udp = "@HOST@:1", interval = "1000h" },
      { h2ping = "@HOST@:1", interval = "1h" },
      { h2ping = "@HOST@:2", h2ping_use_tls = false, interval = "1h" },
    ]
  },
  {
    kind = "connect-proxy"
    name = "socket-proxy"
    port = 7500
    proxy {
      destination_service_name  = "socket"
      local_service_socket_path = "/run/example/app.sock"
      mode                      = "transparent"
      transparent_proxy {
        outbound_listener_port = 7501
        dialed_directly        = true
      }
      expose { port = 7502 }
      upstreams = [
        { destination_name = "far", destination_peer = "other", local_bind_port = 7503 },
        {
          destination_name       = "near"
          destination_namespace  = "default"
          destination_partition  = "default"
          local_bind_socket_path = "/run/example/near.sock"
          local_bind_socket_mode = "0660"
        },
      ]
    }
  },
  { kind = "terminating-gateway", name = "out", port = 7600 },
  { kind = "ingress-gateway", name = "in", port = 7601 },
]

checks = [
  { name = "ping", h2ping = "@HOST@:1", interval = "1h" },
  { name = "plain ping", h2ping = "@HOST@:2", h2ping_use_tls = false, interval = "1h" },
]
