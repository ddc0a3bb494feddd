# For `promtool test rules`, beside the rules as the chart renders them. Only the instance "bad" may fire.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad"}', values: 1 1 0x20}
      - {series: 'mountwarden_build_info{instance="bad"}', values: 1 1 stale}
      - {series: 'up{instance="restarted"}', values: 1x8 0 0 1x10}
      - {series: 'mountwarden_build_info{instance="restarted"}', values: 1x20}
      - {series: 'up{instance="not-ours"}', values: 0x20}
    alert_rule_test:
      - alertname: MountwardenAgentDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "The agent on bad is down. Mounts go on, but none starts, stops or heals."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_unit_ready{instance="bad", unit="a"}', values: 1 1 0x20}
      - {series: 'mountwarden_unit_ready{instance="never-ready", unit="a"}', values: 0x20}
      - {series: 'mountwarden_unit_ready{instance="healed", unit="a"}', values: 1x8 0 1x10}
      - {series: 'mountwarden_unit_ready{instance="drained", unit="a"}', values: 1 1 0x20}
      - {series: 'mountwarden_draining{instance="drained"}', values: 0 0 1x20}
    alert_rule_test:
      - alertname: MountwardenUnitNotReady
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: critical}
            exp_annotations: {summary: "a on bad is down or does not answer. See its status."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_unit_restarts_total{instance="bad", unit="a"}', values: 0+1x10}
      - {series: 'mountwarden_unit_restarts_total{instance="once", unit="a"}', values: 0 1x10}
    alert_rule_test:
      - alertname: MountwardenUnitRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: warning}
            exp_annotations: {summary: "a on bad keeps crashing. See its logs."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_unit_oom_kills_total{instance="bad", unit="a"}', values: 0 1x10}
      - {series: 'mountwarden_unit_oom_kills_total{instance="long-ago", unit="a"}', values: 1x10}
    alert_rule_test:
      - alertname: MountwardenUnitOutOfMemory
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: warning}
            exp_annotations: {summary: "a on bad ran out of memory. Raise its limit or the budget."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_unit_degraded{instance="bad", unit="a"}', values: 1x20}
      - {series: 'mountwarden_unit_degraded{instance="briefly", unit="a"}', values: 0x15 1x5}
    alert_rule_test:
      - alertname: MountwardenUnitDegraded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: warning}
            exp_annotations: {summary: "a on bad is degraded. Its status says why."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_units{instance="bad", state="stuck"}', values: 1x10}
      - {series: 'mountwarden_units{instance="good", state="ready"}', values: 1x10}
    alert_rule_test:
      - alertname: MountwardenUnitStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, state: stuck, severity: warning}
            exp_annotations: {summary: "A unit on bad cannot be stopped. Its status says why."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_unit_failed_repairs_total{instance="bad", unit="a"}', values: 0 1x10}
      - {series: 'mountwarden_unit_failed_repairs_total{instance="good", unit="a"}', values: 0x10}
    alert_rule_test:
      - alertname: MountwardenRepairFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: critical}
            exp_annotations: {summary: "A container on bad still has the dead mount of a. Restart it."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_forced_stops_total{instance="bad"}', values: 0 1x10}
      - {series: 'mountwarden_forced_stops_total{instance="restarted"}', values: 3 0x10}
    alert_rule_test:
      - alertname: MountwardenStopForced
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "A stop on bad may have cut an upload short. The agent's log names the unit."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_memory_requested_bytes{instance="bad"}', values: 95x20}
      - {series: 'mountwarden_memory_budget_bytes{instance="bad"}', values: 100x20}
      - {series: 'mountwarden_memory_requested_bytes{instance="good"}', values: 80x20}
      - {series: 'mountwarden_memory_budget_bytes{instance="good"}', values: 100x20}
    alert_rule_test:
      - alertname: MountwardenBudgetNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "New mounts on bad will soon be refused. Raise its budget."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_memory_requested_bytes{instance="bad"}', values: 95x10}
      - {series: 'mountwarden_memory_reserved_bytes{instance="bad"}', values: 64x10}
      - {series: 'mountwarden_memory_requested_bytes{instance="replaced"}', values: 95x10}
      - {series: 'mountwarden_memory_reserved_bytes{instance="replaced"}', values: 200x8 64 200}
      - {series: 'mountwarden_call_errors_total{instance="bad", code="ResourceExhausted"}', values: 0+1x10}
      - {series: 'mountwarden_call_errors_total{instance="mistyped", code="InvalidArgument"}', values: 0+1x10}
    alert_rule_test:
      - alertname: MountwardenMemoryNotSetAside
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "Mounts on bad request more than is set aside, so new ones are refused. Its info says why."}
      - alertname: MountwardenStartsRefused
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: bad, code: ResourceExhausted, severity: warning}
            exp_annotations: {summary: "bad has no memory for new mounts. Its log says why."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_unit_upload_waiting_seconds{instance="bad", unit="a"}', values: 0+60x70}
      - {series: 'mountwarden_unit_pending_upload_files{instance="bad", unit="b"}', values: 1x70}
      - {series: 'mountwarden_unit_upload_waiting_seconds{instance="busy", unit="a"}', values: 3x70}
      - {series: 'mountwarden_unit_pending_upload_files{instance="busy", unit="a"}', values: 5x30 0 5x40}
    alert_rule_test:
      - alertname: MountwardenUploadsPending
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: warning}
            exp_annotations: {summary: "a on bad has long had files that only this node holds. See its logs."}
          - exp_labels: {instance: bad, unit: b, severity: warning}
            exp_annotations: {summary: "b on bad has long had files that only this node holds. See its logs."}
  - interval: 1m
    input_series:
      - {series: 'mountwarden_unit_set_aside_files{instance="bad", unit="a"}', values: 0 1x20}
      - {series: 'mountwarden_unit_set_aside_files{instance="cleared", unit="a"}', values: 1 0x20}
      - {series: 'mountwarden_unit_report_failing{instance="bad", unit="a"}', values: 1x20}
      - {series: 'mountwarden_unit_report_failing{instance="once", unit="a"}', values: 0x18 1 1}
      - {series: 'mountwarden_left_over_caches{instance="bad"}', values: 1x20}
      - {series: 'mountwarden_left_over_caches{instance="taken-over"}', values: 1x10 0x10}
      - {series: 'mountwarden_unit_cache_used_bytes{instance="bad", unit="a"}', values: 95x20}
      - {series: 'mountwarden_unit_cache_size_bytes{instance="bad", unit="a"}', values: 100x20}
      - {series: 'mountwarden_unit_cache_used_bytes{instance="good", unit="a"}', values: 50x20}
      - {series: 'mountwarden_unit_cache_size_bytes{instance="good", unit="a"}', values: 100x20}
    alert_rule_test:
      - alertname: MountwardenUploadsUnknown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: warning}
            exp_annotations: {summary: "a on bad does not say what it has yet to upload. See its status."}
      - alertname: MountwardenFilesSetAside
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: critical}
            exp_annotations: {summary: "a on bad has files that it will not upload. Run mountwarden set-aside list."}
      - alertname: MountwardenCacheLeftOver
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "bad may hold the only copy of files that no daemon is uploading. Run mountwarden cache list."}
      - alertname: MountwardenCacheNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, unit: a, severity: warning}
            exp_annotations: {summary: "The cache of a on bad is nearly full. Raise its size, or see why it does not upload."}
