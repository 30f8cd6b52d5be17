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

  - name: a node is well for an hour
    interval: 1m
    input_series:
      - {series: 'up{job="regkeep", instance="a"}', values: 1x60}
      - {series: 'regkeep_token_valid{instance="a", role="web"}', values: 1x60}
      - {series: 'regkeep_entries{instance="a", state="ok"}', values: 5x60}
      - {series: 'regkeep_entries{instance="a", state="stranded"}', values: 0x60}
      - {series: 'regkeep_drift_entries{instance="a"}', values: 0x60}
      - {series: 'regkeep_last_good_pass_timestamp_seconds{instance="a"}', values: 0+60x60}
      - {series: 'regkeep_orphans{instance="a", kind="k"}', values: 0x60}
      - {series: 'regkeep_delete_cap_reached{instance="a"}', values: 0x60}
      - {series: 'regkeep_dry_run{instance="a"}', values: 0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 1h, exp_samples: []}

  - name: each trouble is quiet while it is new, and fires when it lasts
    interval: 1m
    input_series:
      - {series: 'up{job="regkeep", instance="a"}', values: 0x30}
      - {series: 'regkeep_token_valid{instance="a", role="web"}', values: 0x30}
      - {series: 'regkeep_entries{instance="a", state="stranded"}', values: 1x30}
      - {series: 'regkeep_drift_entries{instance="a"}', values: 1x30}
      - {series: 'regkeep_last_good_pass_timestamp_seconds{instance="a"}', values: 0x30}
      - {series: 'regkeep_orphans{instance="a", kind="k"}', values: 1x30}
      - {series: 'regkeep_delete_cap_reached{instance="a"}', values: 1x30}
      - {series: 'regkeep_token_problem{instance="a", role="web", code="vault"}', values: 1x30}
      - {series: 'regkeep_problem{instance="a", code="nomad"}', values: 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RegkeepDown", instance="a"}', value: 1}
          - {labels: '{alertname="RegkeepTokenInvalid", instance="a"}', value: 1}
          - {labels: '{alertname="RegkeepEntriesStranded", instance="a"}', value: 1}
          - {labels: '{alertname="RegkeepDrift", instance="a"}', value: 1}
          - {labels: '{alertname="RegkeepNoGoodPass", instance="a"}', value: 1}
          - {labels: '{alertname="RegkeepOrphans", instance="a"}', value: 1}
          - {labels: '{alertname="RegkeepDeleteCapReached", instance="a"}', value: 1}
          - {labels: '{alertname="RegkeepTokenProblem", instance="a"}', value: 1}
          - {labels: '{alertname="RegkeepProblem", instance="a"}', value: 1}

  - name: a dry run is left on
    interval: 1m
    input_series:
      - {series: 'regkeep_dry_run{instance="a"}', values: 1x4400}
    promql_expr_test:
      - expr: &dry count by (alertname, instance) (ALERTS{alertstate="firing", instance="a"})
        eval_time: 71h
        exp_samples: []
      - expr: *dry
        eval_time: 73h
        exp_samples: [{labels: '{alertname="RegkeepDryRun", instance="a"}', value: 1}]
