# Prometheus alert rules for `pacer shaper run`. They expect its scrape job to be named `pacer`.
groups:
  - name: pacer
    rules:
      - alert: PacerUnreachable
        expr: up{job="pacer"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The supervisor at {{ $labels.instance }} does not answer. Check its service."

      - alert: PacerShaperDown
        expr: pacer_shaper_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No shaper runs at {{ $labels.instance }}. The supervisor's log says why."

      - alert: PacerLinkDown
        expr: pacer_link_up == 0 and pacer_shaper_up == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The shaping VM at {{ $labels.instance }} has no link. Check its NIC."

      - alert: PacerShaperRestarting
        expr: increase(pacer_shaper_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The shaper at {{ $labels.instance }} keeps restarting. The supervisor's log says why."

      # An idle shaper sends so few batches that one miss would be a large share.
      - alert: PacerMissingDeadlines
        expr: >-
          rate(pacer_missed_deadlines_total[5m]) / rate(pacer_epochs_total[5m]) > 0.001
          and increase(pacer_missed_deadlines_total[5m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 0.1% of batches leave {{ $labels.instance }} late, which can leak. Run pacer shaper calibrate."

      - alert: PacerUsageNotSaved
        expr: pacer_usage_unsaved_seconds > 2 * pacer_usage_interval_seconds + 60
        labels: {severity: critical}
        annotations:
          summary: "Usage at {{ $labels.instance }} does not reach the disk. Check state_dir before any restart."

      - alert: PacerTenantNotServed
        expr: pacer_tenant_served == 0 and ignoring (tenant) pacer_shaper_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} is not served. See pacer shaper status."

      - alert: PacerTenantLosingCells
        expr: rate(pacer_tenant_cells_lost_total[5m]) / rate(pacer_tenant_cells_sent_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Tenant {{ $labels.tenant }} loses over 5% of its cells. Check the path to its clients."
