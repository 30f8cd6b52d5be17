check = {
  id       = "node-put"
  name     = "a node-level probe"
  http     = "http://@PROBE@/@SIDE@/put"
  method   = "PUT"
  body     = "line one\nline \"two\""
  interval = "1s"
  header {
    X-Node = ["yes"]
  }
}

checks {
  name          = "follows single"
  service_id    = "native"
  alias_service = "single"
}

checks {
  name       = "follows the server"
  alias_node = "server-1"
}
