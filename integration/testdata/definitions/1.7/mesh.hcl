services {
  name    = "shop"
  address = "@HOST@"
  port    = 7000
  tags    = ["inherited"]
  connect {
    sidecar_service {
      proxy { local_service_address = "@HOST@" }
    }
  }
}

services {
  name = "cart"
  port = 7001
  connect {
    sidecar_service {
      name = "cart-envoy"
      port = 7101
      meta { role = "proxy" }
      check { ttl = "1h" }
      proxy {
        upstreams {
          destination_name = "shop"
          local_bind_port  = 7201
        }
        upstreams {
          destination_type   = "prepared_query"
          destination_name   = "nearest"
          datacenter         = "dc1"
          local_bind_address = "@HOST@"
          local_bind_port    = 7202
          config { connect_timeout_ms = 1500 }
          mesh_gateway { mode = "none" }
        }
        config {
          protocol  = "http"
          Mixed_Key = true
          ratio     = 0.5
          flags     = ["a", "b"]
          limits { max_connections = 3 }
        }
      }
    }
  }
}
