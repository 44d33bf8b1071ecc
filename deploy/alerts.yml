# Prometheus rules for duplex-gateway. See docs/observability.md.
groups:
  - name: duplex-gateway
    rules:
      # What to scale on. It is above zero as soon as one caller waits, even with no worker up.
      - record: duplex:slots_wanted
        expr: max by (model) (duplex_slots_busy + duplex_waiting_calls)

      - alert: DuplexNoWorker
        expr: max by (model) (duplex_waiting_calls) > 0 and max by (model) (duplex_slots) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Callers of {{ $labels.model }} are waiting, and no worker has come up."}

      - alert: DuplexQueue
        expr: max by (model) (duplex_waiting_calls) > 0 and max by (model) (duplex_slots) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Every slot of {{ $labels.model }} has been taken for ten minutes."}

      - alert: DuplexWorkerDown
        expr: max by (worker) (duplex_worker_up) == 0 and max by (worker) (duplex_worker_draining) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} is failing its health check."}

      - alert: DuplexWorkerLate
        expr: |
          sum by (worker) (rate(duplex_worker_late_units_total[5m]))
            / sum by (worker) (rate(duplex_worker_step_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} answers more than 5% of its units late."}

      - alert: DuplexWorkerFailing
        expr: sum by (worker) (increase(duplex_worker_failures_total[10m])) > 3
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.worker }} keeps failing calls or replies."}

      - alert: DuplexGatewayOverloaded
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(duplex_event_loop_lag_seconds_bucket[5m]))) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} needs more processes or cores."}

      - alert: DuplexWebhooksLost
        # A tenant's series first appears with its first loss.
        expr: |
          sum by (tenant) (increase(duplex_webhooks_lost_total[1h]) > 0
            or (duplex_webhooks_lost_total unless duplex_webhooks_lost_total offset 1h))
        labels: {severity: critical}
        annotations: {summary: "Webhooks of {{ $labels.tenant }} have been given up, so bills are missing."}
