# Runs once on each host: reads what the host has, serves it at /metrics, and forwards it if
# RACKTEL_CLUSTER is set. A component whose `only_if` is empty is left out.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:RACKTEL_OTLP_GRPC:-localhost:4327}
      http:
        endpoint: ${env:RACKTEL_OTLP_HTTP:-localhost:4328}
  host:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    root_path: ${env:RACKTEL_ROOT:-/}
  hpc:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    root_path: ${env:RACKTEL_ROOT:-/}
  nvidia:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    root_path: ${env:RACKTEL_ROOT:-/}
  amdgpu:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    root_path: ${env:RACKTEL_ROOT:-/}
  lustre_jobs:
    root_path: ${env:RACKTEL_ROOT:-/}
  daos:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    cleanup: ${env:RACKTEL_DAOS_CLEANUP:-false}
  jobs:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    root_path: ${env:RACKTEL_ROOT:-/}
  health:
    ask_servers: ${env:RACKTEL_HEALTH_ASK_SERVERS:-false}
  spdk:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    endpoint: ${env:RACKTEL_SPDK:-unix:///var/tmp/spdk.sock}
    username: ${env:RACKTEL_SPDK_USERNAME:-}
    password: ${env:RACKTEL_SPDK_PASSWORD:-}
  redfish:
    only_if: ${env:RACKTEL_BMC:-}
    collection_interval: ${env:RACKTEL_BMC_INTERVAL:-30s}
    targets:
      - endpoint: ${env:RACKTEL_BMC:-}
    username: ${env:RACKTEL_BMC_USERNAME:-}
    password: ${env:RACKTEL_BMC_PASSWORD:-}
    tls:
      ca_file: ${env:RACKTEL_BMC_CA_FILE:-}
      insecure_skip_verify: ${env:RACKTEL_BMC_SKIP_VERIFY:-false}
  influxdb:
    only_if: ${env:RACKTEL_INFLUX_LISTEN:-}
    endpoint: ${env:RACKTEL_INFLUX_LISTEN:-}
  prometheus:
    only_if: ${env:RACKTEL_SCRAPE:-}
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    targets: ${env:RACKTEL_SCRAPE:-}
  syslog:
    only_if: ${env:RACKTEL_SYSLOG:-}
    udp: {listen_address: "${env:RACKTEL_SYSLOG:-}"}
    tcp: {listen_address: "${env:RACKTEL_SYSLOG:-}"}
  kernel_log:
    only_if: ${env:RACKTEL_KERNEL_LOG:-on}
    root_path: ${env:RACKTEL_ROOT:-/}
    storage: file_storage
  events:
    only_if: ${env:RACKTEL_EVENTS:-on}
    root_path: ${env:RACKTEL_ROOT:-/}
    patterns_file: ${env:RACKTEL_EVENT_PATTERNS:-}
    storage: file_storage
  journald/system:
    only_if: ${env:RACKTEL_JOURNAL:-}
    storage: file_storage
    # All but the kernel's lines, which kernel_log brings.
    matches: [_TRANSPORT: journal, _TRANSPORT: stdout, _TRANSPORT: syslog, _TRANSPORT: driver]
    all: true
    convert_message_bytes: true
    convert_to_semantic_conventions: true
    # The host is to have the one name that its metrics have.
    operators: [{type: remove, field: 'resource["host.name"]', on_error: send_quiet}]
  filelog/files:
    only_if: ${env:RACKTEL_LOG_FILES:-}
    include: ${env:RACKTEL_LOG_FILES:-}
    include_file_path: true
    storage: file_storage

processors:
  memory_limiter:
    limit_mib: ${env:RACKTEL_MEMORY_MIB:-480}  # under the systemd unit's cap
  resourcedetection:
  job_labels:
  log_labels:
    root_path: ${env:RACKTEL_ROOT:-/}
  rollup:
  # Of `host` and `hpc`, keeps what job figures, findings and the shipped rules and dashboards read.
  filter/lean:
    only_if: ${env:RACKTEL_LEAN:-}
    metric_conditions:
      - >-
        scope.name == "racktel.host" and not (
          IsMatch(metric.name, "^(racktel|system)[._]")
          or IsMatch(metric.name, "^cpu_usage_") and datapoint.attributes["cpu"] == "cpu-total"
          or IsMatch(metric.name, "^mem_(total|used|used_percent|cached|buffered|free)$")
          or IsMatch(metric.name, "^net_(bytes_recv|bytes_sent|err_in|drop_in)$")
          or IsMatch(metric.name, "^netstat_tcp_(established|listen|time_wait)$")
          or IsMatch(metric.name, "^(diskio_(read|write)_bytes|disk_used_percent|kernel_boot_time)$")
        )
      - >-
        scope.name == "racktel.hpc" and not (
          IsMatch(metric.name, "^(racktel|system|lnet|infiniband)[.]")
          or IsMatch(metric.name, "^lustre[.](rpc[.]|client[.](io|operations)$)")
          or IsMatch(metric.name, "^node_infiniband_(state_id|link_downed|symbol_error)")
          or IsMatch(metric.name, "^node_infiniband_port_(errors_received|transmit_wait)")
          or IsMatch(metric.name, "^node_mountstats_nfs_total_")
          or IsMatch(metric.name, "^node_mountstats_nfs_operations_(request|response|major)")
          or IsMatch(metric.name, "^node_(rapl_|edac_(un)?correctable_|hwmon_temp_(crit_)?celsius)")
          or IsMatch(metric.name, "^node_cpu_(scaling_frequency_hertz|(core|package)_throttles)")
          or metric.name == "node_cpu_frequency_max_hertz" and datapoint.attributes["cpu"] == "0"
        )
      - >-
        scope.name == "racktel.daos"
        and IsMatch(metric.name, "^client_.*_(min|max|mean|stddev|sumsquares)$")
  cardinality: {max_series: 500000}

exporters:
  prometheus:
    endpoint: ${env:RACKTEL_PROMETHEUS:-localhost:9464}
  otlp_http/cluster:
    only_if: ${env:RACKTEL_CLUSTER:-}
    endpoints: ${env:RACKTEL_CLUSTER:-}
    endpoint_strategy: spread
    compression: zstd
    send_jitter: ${env:RACKTEL_SEND_JITTER:-5s}
    # After an outage every node drains at once, so one request each is plenty.
    sending_queue: {storage: file_storage, num_consumers: 1}
    tls:
      ca_file: ${env:RACKTEL_TLS_CA:-}
      cert_file: ${env:RACKTEL_TLS_CERT:-}
      key_file: ${env:RACKTEL_TLS_KEY:-}
  log_store:
    unless: ${env:RACKTEL_CLUSTER:-}
    name: node
    max_bytes: ${env:RACKTEL_LOGS_MAX_BYTES:-64MiB}
    max_age: ${env:RACKTEL_LOGS_MAX_AGE:-7d}

extensions:
  file_storage: {subdirectory: node}
  health_check:
    endpoint: ${env:RACKTEL_STATUS:-localhost:13133}

service:
  extensions: [file_storage, health_check]
  pipelines:
    # Every process's own series stay on the node...
    metrics/local:
      receivers: &sources
        [otlp, host, hpc, nvidia, amdgpu, lustre_jobs, daos, jobs, health,
         spdk, redfish, influxdb, prometheus]
      processors: [memory_limiter, resourcedetection, job_labels, filter/lean, cardinality]
      exporters: [prometheus]
    # ...and one set of series for each job goes on.
    metrics:
      receivers: *sources
      processors: [memory_limiter, resourcedetection, job_labels, rollup, filter/lean, cardinality]
      exporters: [otlp_http/cluster]
    logs:
      receivers: [otlp, redfish, syslog, kernel_log, events, journald/system, filelog/files]
      processors: [memory_limiter, resourcedetection, log_labels]
      exporters: [otlp_http/cluster, log_store]
    traces:
      receivers: [otlp]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_http/cluster]
