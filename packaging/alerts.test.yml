# promtool test rules packaging/alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a healthy shaper with one restart, rare misses and some loss raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="pacer"}', values: 1x30}
      - {series: 'up{job="other"}', values: 0x30}
      - {series: pacer_shaper_up, values: 1x9 0 1x19}
      - {series: pacer_link_up, values: 1x9 0 1x19}
      - {series: pacer_shaper_restarts_total, values: 0x10 1x19}
      - {series: pacer_epochs_total, values: 0+60000x30}
      - {series: pacer_missed_deadlines_total, values: 0+30x30}
      - {series: 'pacer_epochs_total{instance="idle"}', values: 0+60x30}
      - {series: 'pacer_missed_deadlines_total{instance="idle"}', values: 0+1x30}
      - {series: pacer_usage_interval_seconds, values: 3600x30}
      - {series: pacer_usage_unsaved_seconds, values: 0+60x30}
      - {series: 'pacer_tenant_served{tenant="a"}', values: 1x9 0 1x19}
      - {series: 'pacer_tenant_cells_sent_total{tenant="a"}', values: 0+1000x30}
      - {series: 'pacer_tenant_cells_lost_total{tenant="a"}', values: 0+40x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: a shaper that is down raises one alert, not one for each tenant
    interval: 1m
    input_series:
      - {series: 'up{job="pacer", instance="gone"}', values: 0x10}
      - {series: 'pacer_shaper_up{instance="h"}', values: 0x10}
      - {series: 'pacer_link_up{instance="h"}', values: 0x10}
      - {series: 'pacer_tenant_served{instance="h", tenant="a"}', values: 0x10}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PacerUnreachable", instance="gone"}', value: 1}
          - {labels: '{alertname="PacerShaperDown", instance="h"}', value: 1}

  - name: each trouble of a running shaper raises its alert, whatever a tenant is called
    interval: 1m
    input_series:
      - {series: pacer_shaper_up, values: 1x20}
      - {series: pacer_link_up, values: 0x20}
      - {series: pacer_shaper_restarts_total, values: 0x9 1 2 3x8}
      - {series: pacer_epochs_total, values: 0+60000x20}
      - {series: pacer_missed_deadlines_total, values: 0+90x20}
      - {series: pacer_usage_interval_seconds, values: 10x20}
      - {series: pacer_usage_unsaved_seconds, values: 0+60x20}
      - {series: 'pacer_tenant_served{tenant="{{ 1 }}\"\\"}', values: 0x20}
      - {series: 'pacer_tenant_cells_sent_total{tenant="a"}', values: 0+1000x20}
      - {series: 'pacer_tenant_cells_lost_total{tenant="a"}', values: 0+60x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PacerLinkDown"}', value: 1}
          - {labels: '{alertname="PacerShaperRestarting"}', value: 1}
          - {labels: '{alertname="PacerMissingDeadlines"}', value: 1}
          - {labels: '{alertname="PacerUsageNotSaved"}', value: 1}
          - {labels: '{alertname="PacerTenantNotServed"}', value: 1}
          - {labels: '{alertname="PacerTenantLosingCells"}', value: 1}
    alert_rule_test:
      - alertname: PacerTenantNotServed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: '{{ 1 }}"\'}
            exp_annotations:
              summary: 'Tenant {{ 1 }}"\ is not served. See pacer shaper status.'
