groups:
  - name: racktel-hardware
    rules:
      - alert: SensorHot
        # Many BMCs give 0 for a threshold that they do not have.
        expr: >-
          redfish_thermal_temperatures_reading_celsius
          >= (redfish_thermal_temperatures_upper_threshold_critical > 0) - 5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.address }} is at {{ $value }} °C, within 5 of its critical threshold"
      - alert: FanFailed
        expr: redfish_health{kind="fan"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.address }} is not healthy"
      - alert: PowerSupplyFailed
        expr: redfish_health{kind="power_supply"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.address }} is not healthy"
      - alert: RaidDegraded
        expr: spdk_raid_degraded == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.host }} lacks a member"
      - alert: HealthCritical
        expr: racktel_health_status == 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.check }} on {{ $labels.host }}: {{ $labels.subject }} {{ $labels.state }}; run racktel health there"

  - name: racktel-daos
    rules:
      - alert: DaosRankDown
        expr: max by (cluster, pool) (engine_pool_svc_degraded_ranks) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} degraded ranks"
      - alert: DaosEngineGone
        expr: >-
          group by (cluster, rank) (last_over_time(engine_started_at{rank!=""}[1h]))
          unless on (cluster, rank) engine_started_at
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Rank {{ $labels.rank }} no longer reports"
      - alert: DaosPoolFilling
        # Writes fail once any one target is full, so the fullest counts.
        expr: >-
          max by (cluster, pool, tier) (
            label_replace(engine_pool_vos_space_scm_used / (engine_pool_vos_space_scm_total > 0), "tier", "scm", "", "")
            or label_replace(engine_pool_vos_space_nvme_used / (engine_pool_vos_space_nvme_total > 0), "tier", "nvme", "", "")
          ) > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A target of pool {{ $labels.pool }} has used {{ $value | humanizePercentage }} of its {{ $labels.tier }}"

  - name: racktel-pipeline
    rules:
      - alert: NodeSilent
        expr: time() - host:racktel_last_seen:timestamp > 120
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Nothing has come from {{ $labels.host }} for {{ $value | humanizeDuration }}"
      - alert: QueueGrowing
        expr: >-
          min_over_time(otelcol_exporter_queue_size[2m])
          > max_over_time(otelcol_exporter_queue_size[2m] offset 3m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.data_type }} queue of {{ $labels.exporter }} on {{ $labels.instance }} keeps growing"
