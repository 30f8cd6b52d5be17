token_sink = "/var/lib/regkeep/consul-token"
on_rotate  = "systemctl --no-ask-password try-restart nomad.service"
