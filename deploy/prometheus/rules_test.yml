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
      - {series: 'racktel_source_up{host="n2",receiver="redfish"}', values: 1x40}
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

  - name: parts and GPUs
    interval: 1m
    input_series:
      - {series: 'redfish_health{address="b",kind="memory",name="A1"}', values: 1x20}
      - {series: 'redfish_health{address="c",kind="memory",name="A1"}', values: 0x20}
      - {series: 'redfish_failure_predicted{address="b",kind="drive",name="D1"}', values: 1x20}
      - {series: 'redfish_failure_predicted{address="c",kind="drive",name="D1"}', values: 0x20}
      - {series: 'gpu_up{host="n1",gpu="0"}', values: 0x20}
      - {series: 'gpu_up{host="n2",gpu="0"}', values: 1x20}
      - {series: 'gpu_temperature_celsius{host="n1",gpu="0"}', values: 88x20}
      - {series: 'gpu_temperature_celsius{host="n2",gpu="0"}', values: 70x20}
      - {series: 'gpu_ecc_errors_total{host="n1",gpu="0",type="uncorrected"}', values: 2x20}
      - {series: 'gpu_ecc_errors_total{host="n2",gpu="0",type="uncorrected"}', values: 0x20}
      - {series: 'gpu_ecc_errors_total{host="n2",gpu="0",type="corrected"}', values: 9x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: PartUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, kind: memory, address: b, name: A1}
            exp_annotations: {summary: "The memory A1 on b is not healthy"}
      - eval_time: 10m
        alertname: FailurePredicted
        exp_alerts:
          - exp_labels: {severity: warning, kind: drive, address: b, name: D1}
            exp_annotations: {summary: "The BMC b expects the drive D1 to fail"}
      - eval_time: 10m
        alertname: GpuLost
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, gpu: "0"}
            exp_annotations: {summary: "GPU 0 on n1 does not answer"}
      - eval_time: 10m
        alertname: GpuHot
        exp_alerts:
          - exp_labels: {severity: warning, host: n1, gpu: "0"}
            exp_annotations: {summary: "GPU 0 on n1 is at 88 °C"}
      - eval_time: 10m
        alertname: GpuMemoryErrors
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, gpu: "0", type: uncorrected}
            exp_annotations: {summary: "GPU 0 on n1 has had 2 uncorrected memory errors; reset it"}

  - name: GPUs' health
    interval: 1m
    input_series:
      - {series: 'gpu_info{host="n1",uuid="a",gpu="0",pci_bus_id="0000:c1:00.0"}', values: 1x20}
      - {series: 'gpu_info{host="n1",uuid="b",gpu="1",pci_bus_id="0000:c6:00.0"}', values: 1x20}
      - {series: 'gpu_temperature_celsius{host="n1",uuid="a",gpu="0"}', values: 90x20}
      - {series: 'gpu_temperature_celsius{host="n1",uuid="b",gpu="1"}', values: 97x20}
      - {series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{host="n2",gpu="0"}', values: 1x20}
      - {series: 'DCGM_FI_DEV_ROW_REMAP_FAILURE{host="n2",gpu="1"}', values: 0x20}
      - {series: 'DCGM_FI_DEV_ROW_REMAP_PENDING{host="n2",gpu="0"}', values: 0x20}
      - {series: 'DCGM_FI_DEV_ROW_REMAP_PENDING{host="n2",gpu="1"}', values: 1x20}
      - {series: 'DCGM_FI_DEV_RETIRED_PENDING{host="n3",gpu="0"}', values: 1x20}
      - {series: 'DCGM_FI_DEV_RETIRED_PENDING{host="n3",gpu="1"}', values: 0x20}
      - {series: 'DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{host="n2",gpu="0"}', values: 8x20}
      - {series: 'DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{host="n2",gpu="1"}', values: 36x20}
      - {series: 'DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{host="n2",gpu="2"}', values: 128x20}
      - {series: 'DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{host="n2",gpu="3"}', values: 279x20} # all harmless bits
      - {series: 'DCGM_FI_DEV_CLOCK_THROTTLE_REASONS{host="n2",gpu="4"}', values: 4x10 32x10}
    alert_rule_test:
      - eval_time: 15m
        alertname: GpuHot
        exp_alerts:
          - exp_labels: {severity: warning, host: n1, uuid: b, gpu: "1"}
            exp_annotations: {summary: "GPU 1 on n1 is at 97 °C"}
      - eval_time: 15m
        alertname: GpuRemapFailed
        exp_alerts:
          - exp_labels: {severity: critical, host: n2, gpu: "0"}
            exp_annotations: {summary: "GPU 0 on n2 could not replace a bad row of its memory; have it checked"}
      - eval_time: 15m
        alertname: GpuNeedsReset
        exp_alerts:
          - exp_labels: {severity: warning, host: n2, gpu: "1"}
            exp_annotations: {summary: "GPU 1 on n2 uses bad memory until it is reset"}
          - exp_labels: {severity: warning, host: n3, gpu: "0"}
            exp_annotations: {summary: "GPU 0 on n3 uses bad memory until it is reset"}
      - eval_time: 15m
        alertname: GpuThrottled
        exp_alerts:
          - exp_labels: {severity: warning, host: n2, gpu: "0"}
            exp_annotations: {summary: "GPU 0 on n2 is slowed down; check its cooling and power supply"}
          - exp_labels: {severity: warning, host: n2, gpu: "1"}
            exp_annotations: {summary: "GPU 1 on n2 is slowed down; check its cooling and power supply"}
          - exp_labels: {severity: warning, host: n2, gpu: "2"}
            exp_annotations: {summary: "GPU 2 on n2 is slowed down; check its cooling and power supply"}

  - name: memory
    interval: 1m
    input_series:
      - {series: 'node_edac_uncorrectable_errors_total{host="n1",controller="0"}', values: 2x80}
      - {series: 'node_edac_uncorrectable_errors_total{host="n1",controller="1"}', values: 0x80}
      - {series: 'node_edac_correctable_errors_total{host="n1",controller="0"}', values: 0+5x80}
      - {series: 'node_edac_correctable_errors_total{host="n1",controller="1"}', values: 9000+1x80}
      - {series: 'node_edac_correctable_errors_total{host="rebooted",controller="0"}', values: 9000x40 0x40}
    alert_rule_test:
      - eval_time: 70m
        alertname: MemoryErrors
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, controller: "0"}
            exp_annotations: {summary: "Memory controller 0 on n1 has had 2 uncorrected errors"}
      - eval_time: 70m
        alertname: MemoryWearing
        exp_alerts:
          - exp_labels: {severity: warning, host: n1, controller: "0"}
            exp_annotations: {summary: "Memory controller 0 on n1 corrected 300 errors in an hour"}

  - name: jobs on Lustre's servers
    interval: 1m
    input_series:
      - {series: 'lustre_job_stats_total{host="m1",filesystem="s",component="mdt",jobid="7",operation="open"}', values: 0+360000x20}
      - {series: 'lustre_job_stats_total{host="m2",filesystem="s",component="mdt",jobid="7",operation="close"}', values: 0+360000x20}
      - {series: 'lustre_job_stats_total{host="m1",filesystem="s",component="mdt",jobid="8",operation="open"}', values: 0+360000x20}
      - {series: 'lustre_job_stats_total{host="o1",filesystem="s",component="ost",jobid="8",operation="punch"}', values: 0+900000x20}
      - {series: 'lustre_job_stats_total{host="m1",filesystem="s",component="mdt",jobid="other",operation="open"}', values: 0+900000x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: LustreMetadataStorm}
      - eval_time: 18m
        alertname: LustreMetadataStorm
        exp_alerts:
          - exp_labels: {severity: warning, filesystem: s, jobid: "7"}
            exp_annotations: {summary: "Requests in the name of job 7 reach the metadata servers of s at 12k a second"}

  - name: a fault outlives its source, but not its cure
    interval: 1m
    input_series:
      - {series: 'redfish_health{kind="fan",address="dead",name="F",instance="dead"}', values: 2x10 stale}
      - {series: 'racktel_source_up{receiver="redfish",host="n1",target="t",instance="dead"}', values: 1x10 0x50}
      - {series: 'redfish_health{kind="fan",address="silent",name="F",instance="silent"}', values: 2x10}
      - {series: 'racktel_source_up{receiver="redfish",host="n1",target="t",instance="silent"}', values: 1x10}
      - {series: 'redfish_health{kind="fan",address="mended",name="F",instance="mended"}', values: 2x10 0x50}
      - {series: 'racktel_source_up{receiver="redfish",host="n1",target="t",instance="mended"}', values: 1x61}
      - {series: 'redfish_health{kind="fan",address="removed",name="F",instance="removed"}', values: 2x10 stale}
      - {series: 'racktel_source_up{receiver="redfish",host="n1",target="t",instance="removed"}', values: 1x61}
    alert_rule_test:
      - eval_time: 50m
        alertname: FanFailed
        exp_alerts:
          - exp_labels: {severity: critical, kind: fan, address: dead, name: F, instance: dead}
            exp_annotations: {summary: "F on dead is not healthy"}
          - exp_labels: {severity: critical, kind: fan, address: silent, name: F, instance: silent}
            exp_annotations: {summary: "F on silent is not healthy"}
      - eval_time: 50m
        alertname: SourceFailing
        exp_alerts:
          - exp_labels: {severity: warning, receiver: redfish, host: n1, target: t, instance: dead}
            exp_annotations: {summary: "redfish t on n1 cannot be read; racktel status says why"}

  - name: fabric
    interval: 1m
    input_series:
      - {series: 'node_infiniband_state_id{host="n1",device="d",port="1"}', values: 4x5 1x30}
      - {series: 'node_infiniband_state_id{host="n2",device="d",port="1"}', values: 1x36}
      - {series: 'node_infiniband_state_id{host="n3",device="d",port="1"}', values: 4x36}
      - {series: 'node_infiniband_link_downed_total{host="n1",device="d",port="1"}', values: 0+1x36}
      - {series: 'node_infiniband_link_downed_total{host="n2",device="d",port="1"}', values: 7x36}
      - {series: 'node_infiniband_symbol_error_total{host="n1",device="d",port="1"}', values: 0+50x36}
      - {series: 'node_infiniband_symbol_error_total{host="n2",device="d",port="1"}', values: 900x36}
      - {series: 'lnet_errors_total{host="n1"}', values: 0+1x36}
      - {series: 'lnet_errors_total{host="n2"}', values: 0 0 5x34}
    alert_rule_test:
      - eval_time: 30m
        alertname: InfinibandPortDown
        exp_alerts:
          - exp_labels: {severity: critical, device: d, port: "1", host: n1}
            exp_annotations: {summary: "Port 1 of d on n1 is no longer active"}
      - eval_time: 30m
        alertname: InfinibandLinkFlapping
        exp_alerts:
          - exp_labels: {severity: warning, device: d, port: "1", host: n1}
            exp_annotations: {summary: "The link of d port 1 on n1 keeps going down"}
      - eval_time: 30m
        alertname: InfinibandErrors
        exp_alerts:
          - exp_labels: {severity: warning, device: d, port: "1", host: n1}
            exp_annotations: {summary: "Port 1 of d on n1 receives damaged data; check its cable"}
      - eval_time: 30m
        alertname: LnetErrors
        exp_alerts:
          - exp_labels: {severity: warning, host: n1}
            exp_annotations: {summary: "LNet on n1 keeps having errors"}

  - name: storage
    interval: 1m
    input_series:
      - {series: 'lustre_rpc_requests_total{host="n1",filesystem="a",service="ost"}', values: 0+60x30}
      - {series: 'lustre_rpc_requests_total{host="n1",filesystem="b",service="ost"}', values: 0+60x30}
      - {series: 'lustre_rpc_wait_time_seconds_total{host="n1",filesystem="a",service="ost"}', values: 0+120x30}
      - {series: 'lustre_rpc_wait_time_seconds_total{host="n1",filesystem="b",service="ost"}', values: 0+1x30}
      - {series: 'node_mountstats_nfs_operations_major_timeouts_total{host="n1",export="a"}', values: 0+1x30}
      - {series: 'node_mountstats_nfs_operations_major_timeouts_total{host="n1",export="b"}', values: 4x30}
      - {series: 'spdk_lvstore_free_bytes{host="n1",name="s"}', values: 5x30}
      - {series: 'spdk_lvstore_free_bytes{host="n2",name="s"}', values: 50x30}
      - {series: 'spdk_lvstore_size_bytes{host="n1",name="s"}', values: 100x30}
      - {series: 'spdk_lvstore_size_bytes{host="n2",name="s"}', values: 100x30}
      - {series: 'spdk_nvme_critical_warning{host="n1",controller="c"}', values: 4x30}
      - {series: 'spdk_nvme_critical_warning{host="n2",controller="c"}', values: 0x30}
      - {series: 'spdk_nvme_wear_ratio{host="n1",controller="c"}', values: 0.93x30}
      - {series: 'spdk_nvme_wear_ratio{host="n2",controller="c"}', values: 0.2x30}
      - {series: 'spdk_nvme_media_errors_total{host="n1",controller="c"}', values: 0+1x30}
      - {series: 'spdk_nvme_media_errors_total{host="n2",controller="c"}', values: 3x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: LustreSlow
        exp_alerts:
          - exp_labels: {severity: warning, filesystem: a, service: ost}
            exp_annotations: {summary: "Requests to the ost servers of a take 2s"}
      - eval_time: 25m
        alertname: NfsTimeouts
        exp_alerts:
          - exp_labels: {severity: critical, export: a}
            exp_annotations: {summary: "Requests to a time out"}
      - eval_time: 25m
        alertname: VolumeStoreFilling
        exp_alerts:
          - exp_labels: {severity: warning, host: n1, name: s}
            exp_annotations: {summary: "The volume store s on n1 is 95% allocated"}
      - eval_time: 25m
        alertname: NvmeFailing
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, controller: c}
            exp_annotations: {summary: "c on n1 gives a critical warning"}
      - eval_time: 25m
        alertname: NvmeWorn
        exp_alerts:
          - exp_labels: {severity: warning, host: n1, controller: c}
            exp_annotations: {summary: "c on n1 has used 93% of its life"}
      - eval_time: 25m
        alertname: NvmeMediaErrors
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, controller: c}
            exp_annotations: {summary: "c on n1 could not recover data in the last hour"}

  - name: ranks and rebuilds
    interval: 1m
    input_series:
      - {series: 'engine_events_dead_ranks{host="n1",cluster="a"}', values: 0x19 1x10}
      - {series: 'engine_events_dead_ranks{host="n2",cluster="b"}', values: 3x30}
      - {series: 'engine_pool_svc_disabled_targets{host="n1",pool="a"}', values: 8x30}
      - {series: 'engine_pool_svc_disabled_targets{host="n1",pool="b"}', values: 0x30}
      - {series: 'engine_pool_ops_migrate{host="n1",pool="a"}', values: 0+90x30}
      - {series: 'engine_pool_ops_migrate{host="n1",pool="b"}', values: 500x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: DaosRankDeclaredDead
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a}
            exp_annotations: {summary: "DAOS has declared a rank dead; run dmg system query"}
      - eval_time: 25m
        alertname: DaosTargetsDisabled
        exp_alerts:
          - exp_labels: {severity: warning, pool: a}
            exp_annotations: {summary: "Pool a has 8 disabled targets"}
      - eval_time: 25m
        alertname: DaosRebuilding
        exp_alerts:
          - exp_labels: {severity: warning, pool: a}
            exp_annotations: {summary: "Pool a is still rebuilding"}

  - name: collectors
    interval: 1m
    input_series:
      - {series: 'up{instance="n1",job="racktel"}', values: 0x30}
      - {series: 'up{instance="n2",job="racktel"}', values: 1x30}
      - {series: 'up{job="pods",instance="n3"}', values: 1x5 0x25}
      - {series: 'otelcol_config_last_reload_successful{job="pods",instance="n3"}', values: 1x5 stale}
      - {series: 'up{job="pods",instance="other"}', values: 0x30}
      - {series: 'otelcol_config_last_reload_successful{instance="n1"}', values: 0x30}
      - {series: 'otelcol_config_last_reload_successful{instance="n2"}', values: 0 0 1x28}
      - {series: 'otelcol_dropped_items{instance="n1",component="e",data_type="logs",reason="rejected"}', values: 0+5x30}
      - {series: 'otelcol_dropped_items{instance="n2",component="e",data_type="logs",reason="rejected"}', values: 5x30}
      - {series: 'otelcol_dropped_items{instance="n3",component="e",data_type="logs",reason="rejected"}', values: _x20 7x10}
      - {series: 'otelcol_exporter_failing_since_seconds{instance="n1",exporter="e",data_type="logs"}', values: 60x30}
      - {series: 'otelcol_exporter_failing_since_seconds{instance="n2",exporter="e",data_type="logs"}', values: 0x30}
      - {series: 'otelcol_exporter_queue_size{instance="n1",exporter="e",data_type="logs"}', values: 90x30}
      - {series: 'otelcol_exporter_queue_size{instance="n2",exporter="e",data_type="logs"}', values: 10x30}
      - {series: 'otelcol_exporter_queue_capacity{instance="n1",exporter="e",data_type="logs"}', values: 100x30}
      - {series: 'otelcol_exporter_queue_capacity{instance="n2",exporter="e",data_type="logs"}', values: 100x30}
      - {series: 'racktel_source_problems_total{host="n1",receiver="hpc",reason="rapl_denied"}', values: 1x30}
      - {series: 'racktel_source_problems_total{host="n2",receiver="hpc",reason="nfs_stuck"}', values: 1x30}
      - {series: 'otelcol_problems{instance="n1",problem="memory"}', values: 1x30}
      - {series: 'otelcol_problems{instance="n2",problem="memory"}', values: 0x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: MemoryLimitReached
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, problem: memory}
            exp_annotations: {summary: n1 refuses data for lack of memory}
      - eval_time: 25m
        alertname: CollectorDown
        exp_alerts:
          - exp_labels: {severity: critical, job: racktel, instance: n1}
            exp_annotations: {summary: "The collector at n1 does not answer"}
          - exp_labels: {severity: critical, job: pods, instance: n3}
            exp_annotations: {summary: "The collector at n3 does not answer"}
      - eval_time: 25m
        alertname: ReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "n1 still runs its old configuration; racktel status says why"}
      - eval_time: 25m
        alertname: DataDropped
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, component: e, data_type: logs, reason: rejected}
            exp_annotations: {summary: "e on n1 has dropped logs: rejected"}
          - exp_labels: {severity: warning, instance: n3, component: e, data_type: logs, reason: rejected}
            exp_annotations: {summary: "e on n3 has dropped logs: rejected"}
      - eval_time: 25m
        alertname: DestinationFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, exporter: e, data_type: logs}
            exp_annotations: {summary: "e on n1 cannot deliver logs"}
      - eval_time: 25m
        alertname: QueueFilling
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, exporter: e, data_type: logs}
            exp_annotations: {summary: "The logs queue of e on n1 is 90% full"}
      - eval_time: 25m
        alertname: SourceDenied
        exp_alerts:
          - exp_labels: {severity: warning, host: n1, receiver: hpc, reason: rapl_denied}
            exp_annotations: {summary: "hpc on n1 lacks a privilege; racktel status says which"}

  - name: nodes' verdicts, from two replicas
    interval: 1m
    input_series:
      - {series: 'racktel_node_verdict{cluster="a",host="n1",verdict="faulty",instance="r1"}', values: 1x20 stale}
      - {series: 'racktel_node_verdict{cluster="a",host="n1",verdict="faulty",instance="r2"}', values: 1x20 stale}
      - {series: 'racktel_node_verdict{cluster="a",host="n2",verdict="slow",instance="r1"}', values: 1x20 stale}
      - {series: 'racktel_node_speed_ratio{cluster="a",host="n2",instance="r1"}', values: 0.9x20 stale}
      - {series: 'racktel_node_verdict{cluster="b",host="n2",verdict="ok",instance="r1"}', values: 1x30}
      - {series: 'racktel_node_verdict{cluster="a",host="n3",verdict="unknown",instance="r1"}', values: 1x30}
    alert_rule_test:
      - eval_time: 15m
        alertname: NodeFaulty
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a, host: n1}
            exp_annotations: {summary: "n1 is faulty; racktel jobs nodes --host n1 says why"}
      - eval_time: 15m
        alertname: NodeSlow
        exp_alerts:
          - exp_labels: {severity: warning, cluster: a, host: n2}
            exp_annotations: {summary: "n2 runs at 90% of its peers' speed"}
      - {eval_time: 5m, alertname: NodeSlow}
      - {eval_time: 25m, alertname: NodeFaulty}
      - {eval_time: 25m, alertname: NodeSlow}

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
