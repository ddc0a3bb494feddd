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
        # A unit that was never ready has given its error to its caller.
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
      - alert: MountwardenBudgetNearlyFull
        expr: mountwarden_memory_requested_bytes / mountwarden_memory_budget_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "New mounts on {{ $labels.instance }} will soon be refused. Raise its budget."
