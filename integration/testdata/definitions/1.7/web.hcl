# Blocks. The test replaces @HOST@, @PROBE@ and @SIDE@.
service {
  id                  = "web-1"
  name                = "web"
  tags                = ["primary", "größe=1", "a<b&c"]
  address             = "@HOST@"
  port                = 8080
  enable_tag_override = true
  meta {
    Version     = "1.10"
    enable_this = "yes"
  }
  tagged_addresses {
    lan {
      address = "@HOST@"
      port    = 8081
    }
    wan = { address = "web.example.com", port = 443 }
  }
  weights { passing = 5 }

  check {
    ttl    = "1h"
    status = "warning"
    notes  = "numbered after the list, though it comes first"
  }
  checks = [
    {
      name     = "post"
      http     = "http://@PROBE@/@SIDE@/post?deep=1"
      method   = "POST"
      header   = { X-Probe = ["one", "two"], x_lower = ["three"] }
      interval = "1s"
      timeout  = "30s"
      body     = <<-BODY
        {"ask": "${health}"}
        BODY

      tls_skip_verify                   = true
      output_max_size                   = 512
      success_before_passing            = 2
      failures_before_critical          = 3
      deregister_critical_service_after = "90m"
    },
    { id = "web-tcp", tcp = "@PROBE@", interval = "1s", service_id = "ignored" },
    { grpc = "@HOST@:1/health", grpc_use_tls = true, interval = "1h" },
    { args = ["true", "--quietly"], shell = "/bin/sh", interval = "1s" },
  ]
}
