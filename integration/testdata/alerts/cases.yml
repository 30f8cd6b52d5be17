# For `promtool test rules`, beside what `regkeep init alerts` prints. Each case lists the alerts that fire.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: one target leaves, and another comes back on a new port
    interval: 1m
    input_series:
      - {series: 'up{job="regkeep", instance="a:9180"}', values: 1x10 stale}
      - {series: 'up{job="regkeep", instance="b:20001"}', values: 1x10 stale}
      - {series: 'up{job="regkeep", instance="b:20002"}', values: _x11 1x30}
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{alertname="RegkeepGone", instance="a:9180"}', value: 1}]

  - name: the job has no target
    interval: 1m
    input_series:
      - {series: 'up{job="other", instance="a:9180"}', values: 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="RegkeepNotScraped"}', value: 1}]

  - name: a lease of an hour is not renewed
    interval: 1m
    input_series:
      - {series: 'up{job="regkeep", instance="a"}', values: 1x90}
      - {series: 'regkeep_token_expiry_seconds{instance="a", role="web"}', values: 3600-60x29 3600-60x59}
    promql_expr_test:
      - {expr: *firing, eval_time: 75m, exp_samples: []}
      - expr: *firing
        eval_time: 82m
        exp_samples: [{labels: '{alertname="RegkeepTokenExpiring", instance="a"}', value: 1}]

  - name: the role's TTL is cut to ten minutes, and its leases are renewed
    interval: 1m
    input_series:
      - {series: 'up{job="regkeep", instance="a"}', values: 1x50}
      - {series: 'regkeep_token_expiry_seconds{instance="a", role="web"}', values: 3600-60x29 600-60x5 600-60x5 600-60x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 34m, exp_samples: []}
      - {expr: *firing, eval_time: 46m, exp_samples: []}
