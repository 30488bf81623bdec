# For `promtool test rules`. In each case job a is in trouble and job b is not.
rule_files: [../../deploy/helm/baton/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a model with requests and no worker, but not one that has scaled to zero
    interval: 1m
    input_series:
      - {series: 'baton_model_workers{job="a", model="m", state="ready"}', values: 0x40}
      - {series: 'baton_awaited_model_in_use{job="a", model="m", instance="router-0"}', values: 0x40}
      - {series: 'baton_awaited_model_in_use{job="a", model="m", instance="router-1"}', values: 0x34 1x5}
      - {series: 'baton_workers{job="b", role="generation", state="ready"}', values: 1 0x39}
      - {series: 'baton_model_workers{job="b", model="m", state="ready"}', values: 1 0x39}
      - {series: 'baton_awaited_model_in_use{job="b", model="m", instance="router-0"}', values: 0x40}
    alert_rule_test:
      - {alertname: BatonRoleHasNoWorkers, eval_time: 40m}
      - {alertname: BatonModelNotLoading, eval_time: 40m}
      - alertname: BatonModelHasNoWorkers
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, job: a, model: m}
            exp_annotations: {summary: No worker of a serves m}

  - name: a cache that stays full, but not a brief peak or a worker that is still loading
    interval: 1m
    input_series:
      - {series: 'baton_kv_cache_used_bytes{job="a", role="generation", instance="full"}', values: 95x20}
      - {series: 'baton_kv_cache_total_bytes{job="a", role="generation", instance="full"}', values: 100x20}
      - {series: 'baton_kv_cache_used_bytes{job="b", role="generation", instance="peak"}', values: 85x7 99x2 85x10}
      - {series: 'baton_kv_cache_total_bytes{job="b", role="generation", instance="peak"}', values: 100x20}
      - {series: 'baton_kv_cache_used_bytes{job="b", role="context", instance="loading"}', values: 0x20}
      - {series: 'baton_kv_cache_total_bytes{job="b", role="context", instance="loading"}', values: 0x20}
    alert_rule_test:
      - {alertname: BatonCacheNearlyFull, eval_time: 4m}
      - alertname: BatonCacheNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: a, role: generation, instance: full}
            exp_annotations: {summary: The KV cache of generation worker full is 95% full}

  - name: handles that keep expiring, but not those that one lost router left
    interval: 1m
    input_series:
      - {series: 'baton_expired_handles_total{job="a", role="context"}', values: 0+1x20}
      - {series: 'baton_expired_handles_total{job="b", role="context"}', values: 0x9 40x10}
    alert_rule_test:
      - {alertname: BatonHandlesExpiring, eval_time: 9m}
      - alertname: BatonHandlesExpiring
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations: {summary: KV handles of a keep expiring unread}

  - name: recomputation as a share of all routers' prompts
    interval: 1m
    input_series:
      - {series: 'baton_recomputed_tokens_total{job="a"}', values: 0+200x20}
      - {series: 'baton_prompt_tokens_total{job="a"}', values: 0+9000x20}
      - {series: 'baton_flex_prompt_tokens_total{job="a"}', values: 0+8000x20}
      - {series: 'baton_recomputed_tokens_total{job="b", instance="quiet"}', values: 0+40x20}
      - {series: 'baton_prompt_tokens_total{job="b", instance="quiet"}', values: 0+100x20}
      - {series: 'baton_prompt_tokens_total{job="b", instance="busy"}', values: 0+900x20}
      - {series: 'baton_flex_prompt_tokens_total{job="b", instance="busy"}', values: 0x20}
      - {series: 'baton_flex_prompt_tokens_total{job="b", instance="quiet"}', values: 0x20}
    alert_rule_test:
      - {alertname: BatonRecomputationRising, eval_time: 9m}
      - alertname: BatonRecomputationRising
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations: {summary: a computes 20% of its prompt tokens twice}

  - name: a role whose only worker is dead, but not one that sleeps, never had one or that one router alone cannot see
    interval: 1m
    input_series:
      - {series: 'baton_workers{job="a", role="context", state="ready"}', values: 1x4 0x15}
      - {series: 'baton_workers{job="a", role="context", state="dead"}', values: 0x4 1x15}
      - {series: 'baton_workers{job="a", role="generation", state="ready"}', values: 2x20}
      - {series: 'baton_workers{job="one role", role="context", state="ready"}', values: 0x20}
      - {series: 'baton_workers{job="one role", role="generation", state="ready"}', values: 1x20}
      - {series: 'baton_workers{job="b", role="context", state="ready"}', values: 0x20}
      - {series: 'baton_workers{job="b", role="context", state="sleeping"}', values: 1x20}
      - {series: 'baton_workers{job="b", role="generation", state="ready", instance="new"}', values: 0x20}
      - {series: 'baton_workers{job="b", role="generation", state="ready", instance="old"}', values: 1x20}
    alert_rule_test:
      - {alertname: BatonRoleHasNoWorkers, eval_time: 6m}
      - alertname: BatonRoleHasNoWorkers
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: a, role: context}
            exp_annotations: {summary: a has no context worker}

  - name: the last router's series disappear
    interval: 1m
    input_series:
      - {series: 'baton_kv_cache_total_bytes{job="a", role="context"}', values: 100x20}
      - {series: 'baton_active_requests{job="a"}', values: 3x4 stale}
      - {series: 'baton_kv_cache_total_bytes{job="b", role="context"}', values: 100x20}
      - {series: 'baton_active_requests{job="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: BatonNoRouters, eval_time: 6m}
      - alertname: BatonNoRouters
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: a}
            exp_annotations: {summary: a has workers but no router}

  - name: each target on its own
    interval: 1m
    input_series:
      - {series: 'baton_targets_missed_total{job="a", target="first_token"}', values: 0+25x20}
      - {series: 'baton_targets_missed_total{job="a", target="gap"}', values: 0+8x20}
      - {series: 'baton_requests_total{job="a", outcome="finished"}', values: 0+100x20}
      - {series: 'baton_targets_missed_total{job="b", target="gap"}', values: 0x20}
      - {series: 'baton_requests_total{job="b", outcome="finished"}', values: 0x20}
    alert_rule_test:
      - {alertname: BatonTargetsMissed, eval_time: 9m}
      - alertname: BatonTargetsMissed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: a, target: first_token}
            exp_annotations: {summary: 25% of requests to a miss the first_token target}

  - name: failures, but not clients that leave
    interval: 1m
    input_series:
      - {series: 'baton_requests_total{job="a", outcome="failed"}', values: 0+5x20}
      - {series: 'baton_requests_total{job="a", outcome="finished"}', values: 0+95x20}
      - {series: 'baton_requests_total{job="b", outcome="failed"}', values: 0x20}
      - {series: 'baton_requests_total{job="b", outcome="cancelled"}', values: 0+50x20}
    alert_rule_test:
      - {alertname: BatonRequestsFailing, eval_time: 4m}
      - alertname: BatonRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: a}
            exp_annotations: {summary: 5% of requests to a fail}

  - name: Redis away and back, but not a router that was given none
    interval: 1m
    input_series:
      - {series: 'baton_redis_up{job="a", instance="first"}', values: 1x4 0x4 1x10}
      - {series: 'baton_redis_up{job="a", instance="second"}', values: 1x20}
      - {series: 'baton_redis_up{job="b"}', values: NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN}
    alert_rule_test:
      - {alertname: BatonRedisAway, eval_time: 5m}
      - alertname: BatonRedisAway
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations: {summary: Redis is away for 1 of the routers of a}
      - {alertname: BatonRedisAway, eval_time: 11m}

  - name: one model without workers, beside one that sleeps
    interval: 1m
    input_series:
      - {series: 'baton_model_workers{job="a", model="chat", state="ready"}', values: 1x4 0x10}
      - {series: 'baton_model_workers{job="a", model="embed", state="ready"}', values: 0x15}
      - {series: 'baton_model_workers{job="a", model="embed", state="sleeping"}', values: 1x15}
    alert_rule_test:
      - {alertname: BatonModelHasNoWorkers, eval_time: 6m}
      - alertname: BatonModelHasNoWorkers
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: a, model: chat}
            exp_annotations: {summary: No worker of a serves chat}

  - name: a model whose worker fails each time that it loads, but not one that is slow to load
    interval: 1m
    input_series:
      - {series: 'baton_model_workers{job="a", model="chat", state="ready"}', values: 0x40}
      - {series: 'baton_model_workers{job="a", model="chat", state="loading"}', values: 1x9 0 1x9 0 1x20}
      - {series: 'baton_model_workers{job="b", model="chat", state="ready"}', values: 0x24 1x15}
      - {series: 'baton_model_workers{job="b", model="chat", state="loading"}', values: 1x24 0x15}
    alert_rule_test:
      - {alertname: BatonModelNotLoading, eval_time: 24m}
      - alertname: BatonModelNotLoading
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: critical, job: a, model: chat}
            exp_annotations: {summary: No worker of a has finished loading chat}

  - name: a keys file that stays broken, but not one that is caught half written
    interval: 1m
    input_series:
      - {series: 'baton_keys_file_ok{job="a", instance="first"}', values: 1x4 0x4 1x10}
      - {series: 'baton_keys_file_ok{job="a", instance="second"}', values: 1x20}
      - {series: 'baton_keys_file_ok{job="b"}', values: 1x6 0 1x10}
    alert_rule_test:
      - alertname: BatonKeysFileNotLoading
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: a}
            exp_annotations: {summary: "The keys file does not load for 1 of the routers of a, which keep the old keys"}
      - {alertname: BatonKeysFileNotLoading, eval_time: 11m}
