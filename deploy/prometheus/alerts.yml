# These need recording.yml. A node's series carry the label of the job that runs there, so every
# rule drops `jobid`: otherwise an alert would end and begin again with each job.
groups:
  - name: racktel-hardware
    rules:
      - alert: SensorHot
        # Many BMCs give 0 for a threshold that they do not have.
        expr: >-
          max without (jobid, state, health) (redfish_thermal_temperatures_reading_celsius)
          >= max without (jobid, state, health) (redfish_thermal_temperatures_upper_threshold_critical > 0) - 5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.address }} is at {{ $value }} °C, within 5 of its critical threshold"
      - alert: FanFailed
        expr: part:redfish_unhealthy:timestamp{kind="fan"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.address }} is not healthy"
      - alert: PowerSupplyFailed
        expr: part:redfish_unhealthy:timestamp{kind="power_supply"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.address }} is not healthy"
      - alert: PartUnhealthy
        expr: part:redfish_unhealthy:timestamp{kind!~"fan|power_supply"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kind }} {{ $labels.name }} on {{ $labels.address }} is not healthy"
      - alert: FailurePredicted
        expr: part:redfish_failure_predicted:timestamp
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The BMC {{ $labels.address }} expects the {{ $labels.kind }} {{ $labels.name }} to fail"
      - alert: HealthCritical
        expr: max without (jobid) (racktel_health_status) == 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.check }} on {{ $labels.host }}: {{ $labels.subject }} {{ $labels.state }}; run racktel health there"
      - alert: GpuLost
        expr: min without (jobid) (gpu_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} does not answer"
      - alert: GpuMemoryErrors
        expr: max without (jobid) (gpu_ecc_errors_total{type="uncorrected"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} has had {{ $value }} uncorrected memory errors; reset it"
      - alert: GpuHot
        # AMD's GPUs, whose gpu_info alone has a bus id, report their hottest spot.
        expr: >-
          max without (jobid) (gpu_temperature_celsius) >= 85
          unless on (cluster, host, uuid) (
            gpu_temperature_celsius < 95 and on (cluster, host, uuid) gpu_info{pci_bus_id!=""}
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} is at {{ $value }} °C"
      - alert: GpuRemapFailed
        expr: max without (jobid) (DCGM_FI_DEV_ROW_REMAP_FAILURE) > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} could not replace a bad row of its memory; have it checked"
      - alert: GpuNeedsReset
        expr: >-
          max without (jobid) (DCGM_FI_DEV_ROW_REMAP_PENDING) > 0
          or max without (jobid) (DCGM_FI_DEV_RETIRED_PENDING) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} uses bad memory until it is reset"
      - alert: GpuThrottled
        # NVML's bits 8 (hardware slowdown), 32 and 64 (heat) and 128 (power brake). A sound GPU
        # has the others: it is idle, at its power limit, or at a clock that somebody chose.
        expr: >-
          max without (jobid) (
            floor(DCGM_FI_DEV_CLOCK_THROTTLE_REASONS / 8) % 2 + floor(DCGM_FI_DEV_CLOCK_THROTTLE_REASONS / 32) % 8
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.host }} is slowed down; check its cooling and power supply"
      - alert: MemoryErrors
        expr: max without (jobid) (node_edac_uncorrectable_errors_total) > 0
        labels: {severity: critical}
        annotations:
          summary: "Memory controller {{ $labels.controller }} on {{ $labels.host }} has had {{ $value }} uncorrected errors"
      - alert: MemoryWearing
        expr: >-
          max without (jobid) (node_edac_correctable_errors_total)
          - max without (jobid) (node_edac_correctable_errors_total offset 1h) > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Memory controller {{ $labels.controller }} on {{ $labels.host }} corrected {{ $value }} errors in an hour"

  - name: racktel-nodes
    rules:
      # Each replica of the cluster tier gives the verdicts.
      - alert: NodeFaulty
        expr: max by (cluster, host) (racktel_node_verdict{verdict="faulty"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.host }} is faulty; racktel jobs nodes --host {{ $labels.host }} says why"
      - alert: NodeSlow
        expr: max by (cluster, host) (racktel_node_speed_ratio) and on (cluster, host) racktel_node_verdict{verdict="slow"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.host }} runs at {{ $value | humanizePercentage }} of its peers' speed"

  - name: racktel-fabric
    rules:
      - alert: InfinibandPortDown
        # A port that has not been active for a day is taken to have no cable.
        expr: >-
          max without (jobid) (node_infiniband_state_id) < 4
          and port:node_infiniband_active:timestamp
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Port {{ $labels.port }} of {{ $labels.device }} on {{ $labels.host }} is no longer active"
      - alert: InfinibandLinkFlapping
        expr: sum without (jobid) (increase(node_infiniband_link_downed_total[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "The link of {{ $labels.device }} port {{ $labels.port }} on {{ $labels.host }} keeps going down"
      - alert: InfinibandErrors
        expr: >-
          sum without (jobid) (increase(node_infiniband_symbol_error_total[10m])) > 20
          or sum without (jobid) (increase(node_infiniband_port_errors_received_total[10m])) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.port }} of {{ $labels.device }} on {{ $labels.host }} receives damaged data; check its cable"
      - alert: LnetErrors
        expr: sum without (jobid) (increase(lnet_errors_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "LNet on {{ $labels.host }} keeps having errors"

  - name: racktel-storage
    rules:
      - alert: LustreSlow
        expr: >-
          sum by (cluster, filesystem, service) (rate(lustre_rpc_wait_time_seconds_total[5m]))
          / sum by (cluster, filesystem, service) (rate(lustre_rpc_requests_total[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to the {{ $labels.service }} servers of {{ $labels.filesystem }} take {{ $value | humanizeDuration }}"
      - alert: LustreMetadataStorm
        # Here `jobid` is the job that a process claims, and `uid` its user. "other" is many jobs together.
        expr: >-
          sum by (cluster, filesystem, jobid, uid) (rate(lustre_job_stats_total{component="mdt", jobid!="other"}[5m])) > 10000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests in the name of job {{ $labels.jobid }} reach the metadata servers of {{ $labels.filesystem }} at {{ $value | humanize }} a second"
      - alert: NfsTimeouts
        expr: sum by (cluster, export) (increase(node_mountstats_nfs_operations_major_timeouts_total[10m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Requests to {{ $labels.export }} time out"
      - alert: RaidDegraded
        expr: raid:spdk_raid_degraded:timestamp
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} on {{ $labels.host }} lacks a member"
      - alert: VolumeStoreFilling
        expr: 1 - max without (jobid) (spdk_lvstore_free_bytes / spdk_lvstore_size_bytes) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The volume store {{ $labels.name }} on {{ $labels.host }} is {{ $value | humanizePercentage }} allocated"
      - alert: NvmeFailing
        expr: max without (jobid) (spdk_nvme_critical_warning) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.controller }} on {{ $labels.host }} gives a critical warning"
      - alert: NvmeWorn
        expr: max without (jobid) (spdk_nvme_wear_ratio) >= 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.controller }} on {{ $labels.host }} has used {{ $value | humanizePercentage }} of its life"
      - alert: NvmeMediaErrors
        expr: sum without (jobid) (increase(spdk_nvme_media_errors_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.controller }} on {{ $labels.host }} could not recover data in the last hour"

  - name: racktel-daos
    rules:
      - alert: DaosRankDown
        expr: max by (cluster, pool) (engine_pool_svc_degraded_ranks) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} degraded ranks"
      - alert: DaosRankDeclaredDead
        expr: max by (cluster) (increase(engine_events_dead_ranks[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "DAOS has declared a rank dead; run dmg system query"
      - alert: DaosTargetsDisabled
        expr: max by (cluster, pool) (engine_pool_svc_disabled_targets) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} has {{ $value }} disabled targets"
      - alert: DaosRebuilding
        # A rebuild, drain or reintegration moves objects with this request.
        expr: sum by (cluster, pool) (increase(engine_pool_ops_migrate[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} is still rebuilding"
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
      - alert: SourceFailing
        expr: min without (jobid) (racktel_source_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.receiver }} {{ $labels.target }} on {{ $labels.host }} cannot be read; racktel status says why"
      - alert: SourceDenied
        expr: max without (jobid) (racktel_source_problems_total{reason=~".*denied"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.receiver }} on {{ $labels.host }} lacks a privilege; racktel status says which"
      - alert: CollectorDown
        # Whatever its scrape job is called, as under Kubernetes.
        expr: >-
          up{job=~"racktel.*"} == 0
          or up == 0 and on (job, instance) last_over_time(otelcol_config_last_reload_successful[6h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The collector at {{ $labels.instance }} does not answer"
      - alert: ReloadFailed
        expr: otelcol_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} still runs its old configuration; racktel status says why"
      - alert: DataDropped
        # A reason's series begins with its first drop, which `increase` cannot see.
        expr: >-
          increase(otelcol_dropped_items[10m]) > 0
          or (otelcol_dropped_items > 0 unless last_over_time(otelcol_dropped_items[1h] offset 10m))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} on {{ $labels.instance }} has dropped {{ $labels.data_type }}: {{ $labels.reason }}"
      - alert: MemoryLimitReached
        expr: otelcol_problems{problem="memory"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses data for lack of memory"
      - alert: DestinationFailing
        expr: otelcol_exporter_failing_since_seconds > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.exporter }} on {{ $labels.instance }} cannot deliver {{ $labels.data_type }}"
      - alert: QueueFilling
        expr: otelcol_exporter_queue_size / otelcol_exporter_queue_capacity > 0.6
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.data_type }} queue of {{ $labels.exporter }} on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
      - alert: QueueGrowing
        expr: >-
          min_over_time(otelcol_exporter_queue_size[2m])
          > max_over_time(otelcol_exporter_queue_size[2m] offset 3m)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.data_type }} queue of {{ $labels.exporter }} on {{ $labels.instance }} keeps growing"
