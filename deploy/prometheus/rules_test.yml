# promtool test rules deploy/prometheus/rules_test.yml
# Each case has a faulty series beside a sound one that must stay quiet.
rule_files: [alerts.yml, recording.yml]
evaluation_interval: 30s

tests:
  - name: hardware
    interval: 1m
    input_series:
      - {series: 'redfish_thermal_temperatures_reading_celsius{address="b",name="CPU"}', values: 88x10}
      - {series: 'redfish_thermal_temperatures_upper_threshold_critical{address="b",name="CPU"}', values: 90x10}
      - {series: 'redfish_thermal_temperatures_reading_celsius{address="b",name="inlet"}', values: 23x10}
      - {series: 'redfish_thermal_temperatures_upper_threshold_critical{address="b",name="inlet"}', values: 40x10}
      - {series: 'redfish_thermal_temperatures_reading_celsius{address="b",name="DIMM"}', values: 45x10}
      - {series: 'redfish_thermal_temperatures_upper_threshold_critical{address="b",name="DIMM"}', values: 0x10}
      - {series: 'redfish_health{kind="fan",address="b",name="Fan 1"}', values: 2x10}
      - {series: 'redfish_health{kind="fan",address="b",name="Fan 2"}', values: 0x10}
      - {series: 'redfish_health{kind="power_supply",address="b",name="PSU 1"}', values: 1x10}
      - {series: 'spdk_raid_degraded{host="n1",name="r0"}', values: 1x10}
      - {series: 'spdk_raid_degraded{host="n1",name="r1"}', values: 0x10}
      - {series: 'racktel_health_status{host="n1",check="disk",subject="/",state="full"}', values: 2x10}
      - {series: 'racktel_health_status{host="n2",check="disk",subject="/",state="filling"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: HealthCritical}
      - eval_time: 6m
        alertname: HealthCritical
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, check: disk, subject: /, state: full}
            exp_annotations: {summary: "disk on n1: / full; run racktel health there"}
      - eval_time: 5m
        alertname: SensorHot
        exp_alerts:
          - exp_labels: {severity: critical, address: b, name: CPU}
            exp_annotations: {summary: "CPU on b is at 88 °C, within 5 of its critical threshold"}
      - eval_time: 5m
        alertname: FanFailed
        exp_alerts:
          - exp_labels: {severity: critical, kind: fan, address: b, name: Fan 1}
            exp_annotations: {summary: Fan 1 on b is not healthy}
      - eval_time: 5m
        alertname: PowerSupplyFailed
        exp_alerts:
          - exp_labels: {severity: critical, kind: power_supply, address: b, name: PSU 1}
            exp_annotations: {summary: PSU 1 on b is not healthy}
      - eval_time: 5m
        alertname: RaidDegraded
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, name: r0}
            exp_annotations: {summary: r0 on n1 lacks a member}

  - name: daos
    interval: 1m
    input_series:
      - {series: 'engine_pool_svc_degraded_ranks{pool="a",rank="0"}', values: 2x10}
      - {series: 'engine_pool_svc_degraded_ranks{pool="b",rank="0"}', values: 0x10}
      - {series: 'engine_started_at{rank="0"}', values: 5x10}
      - {series: 'engine_started_at{rank="1"}', values: 5 5 stale}
      - {series: 'engine_pool_vos_space_scm_used{pool="a",target="0"}', values: 10x10}
      - {series: 'engine_pool_vos_space_scm_total{pool="a",target="0"}', values: 100x10}
      - {series: 'engine_pool_vos_space_nvme_used{pool="a",target="0"}', values: 90x10}
      - {series: 'engine_pool_vos_space_nvme_total{pool="a",target="0"}', values: 100x10}
      - {series: 'engine_pool_vos_space_nvme_used{pool="b",target="0"}', values: 1x10}
      - {series: 'engine_pool_vos_space_nvme_total{pool="b",target="0"}', values: 0x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: DaosRankDown
        exp_alerts:
          - exp_labels: {severity: critical, pool: a}
            exp_annotations: {summary: Pool a has 2 degraded ranks}
      - eval_time: 8m
        alertname: DaosEngineGone
        exp_alerts:
          - exp_labels: {severity: critical, rank: "1"}
            exp_annotations: {summary: Rank 1 no longer reports}
      - eval_time: 8m
        alertname: DaosPoolFilling
        exp_alerts:
          - exp_labels: {severity: warning, pool: a, tier: nvme}
            exp_annotations: {summary: A target of pool a has used 90% of its nvme}

  - name: pipeline
    interval: 1m
    input_series:
      - {series: 'racktel_source_up{host="n1"}', values: 1x40}
      - {series: 'racktel_source_up{host="n2"}', values: 1x10}
      - {series: 'otelcol_exporter_queue_size{instance="n1",exporter="e",data_type="metrics"}', values: 0+6x40}
      - {series: 'otelcol_exporter_queue_size{instance="n2",exporter="e",data_type="metrics"}', values: 900-6x40}
      - {series: 'otelcol_exporter_queue_size{instance="n3",exporter="e",data_type="metrics"}', values: 3x40}
    alert_rule_test:
      - {eval_time: 11m, alertname: NodeSilent}
      - eval_time: 40m # long after the series itself has lapsed
        alertname: NodeSilent
        exp_alerts:
          - exp_labels: {severity: warning, host: n2}
            exp_annotations: {summary: Nothing has come from n2 for 30m 0s}
      - eval_time: 20m
        alertname: QueueGrowing
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, exporter: e, data_type: metrics}
            exp_annotations: {summary: The metrics queue of e on n1 keeps growing}

  - name: a job across hosts
    interval: 10s
    input_series:
      - {series: 'client_pool_xferred_update{jobid="7",host="n1"}', values: 0+100x30}
      - {series: 'client_pool_xferred_update{jobid="7",host="n2"}', values: 0+300x30}
      - {series: 'client_started_at{jobid="7",host="n1"}', values: 1x30}
      - {series: 'client_started_at{jobid="7",host="n2"}', values: 1x30}
    promql_expr_test:
      - expr: jobid:client_pool_xferred_update:rate1m + 0
        eval_time: 3m
        exp_samples: [{labels: '{jobid="7"}', value: 40}]
      - expr: jobid:client_hosts:count + 0
        eval_time: 3m
        exp_samples: [{labels: '{jobid="7"}', value: 2}]
