groups:
  - name: mountwarden
    rules:
      - alert: MountwardenAgentDown
        expr: up == 0 and on (job, instance) max_over_time(mountwarden_build_info[6h])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} is down. Mounts go on, but none starts, stops or heals."
      - alert: MountwardenUnitNotReady
        # A unit that was never ready needs no alert, because its caller got the error.
        expr: >-
          mountwarden_unit_ready == 0 and max_over_time(mountwarden_unit_ready[6h]) == 1
          unless on (job, instance) mountwarden_draining == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.unit }} on {{ $labels.instance }} is down or does not answer. See its status."
      - alert: MountwardenUnitRestarting
        expr: increase(mountwarden_unit_restarts_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.unit }} on {{ $labels.instance }} keeps crashing. See its logs."
      - alert: MountwardenUnitOutOfMemory
        expr: increase(mountwarden_unit_oom_kills_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.unit }} on {{ $labels.instance }} ran out of memory. Raise its limit or the budget."
      - alert: MountwardenUnitDegraded
        expr: mountwarden_unit_degraded == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.unit }} on {{ $labels.instance }} is degraded. Its status says why."
      - alert: MountwardenUnitStuck
        expr: mountwarden_units{state="stuck"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A unit on {{ $labels.instance }} cannot be stopped. Its status says why."
      - alert: MountwardenRepairFailed
        expr: increase(mountwarden_unit_failed_repairs_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A container on {{ $labels.instance }} still has the dead mount of {{ $labels.unit }}. Restart it."
      - alert: MountwardenStopForced
        expr: increase(mountwarden_forced_stops_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A stop on {{ $labels.instance }} may have cut an upload short. The agent's log names the unit."
      - alert: MountwardenUploadsPending
        # A report command need not say how long its files have waited.
        expr: >-
          mountwarden_unit_upload_waiting_seconds > 600
          or min_over_time(mountwarden_unit_pending_upload_files[1h]) > 0 and mountwarden_unit_pending_upload_files offset 1h > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.unit }} on {{ $labels.instance }} has long had files that only this node holds. See its logs."
      - alert: MountwardenUploadsUnknown
        expr: mountwarden_unit_report_failing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.unit }} on {{ $labels.instance }} does not say what it has yet to upload. See its status."
      - alert: MountwardenFilesSetAside
        expr: mountwarden_unit_set_aside_files > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.unit }} on {{ $labels.instance }} has files that it will not upload. Run mountwarden set-aside list."
      - alert: MountwardenCacheLeftOver
        expr: mountwarden_left_over_caches > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} may hold the only copy of files that no daemon is uploading. Run mountwarden cache list."
      - alert: MountwardenCacheNearlyFull
        expr: mountwarden_unit_cache_used_bytes / mountwarden_unit_cache_size_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cache of {{ $labels.unit }} on {{ $labels.instance }} is nearly full. Raise its size, or see why it does not upload."
      - alert: MountwardenBudgetNearlyFull
        expr: mountwarden_memory_requested_bytes / mountwarden_memory_budget_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "New mounts on {{ $labels.instance }} will soon be refused. Raise its budget."
      - alert: MountwardenMemoryNotSetAside
        expr: mountwarden_memory_requested_bytes > mountwarden_memory_reserved_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Mounts on {{ $labels.instance }} request more than is set aside, so new ones are refused. Its info says why."
      - alert: MountwardenStartsRefused
        expr: increase(mountwarden_call_errors_total{code="ResourceExhausted"}[10m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no memory for new mounts. Its log says why."
