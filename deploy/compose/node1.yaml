# A DPU: the inputs of OPI's telegraf.conf, and what the sidecar and Telegraf send.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4327"}
      http: {endpoint: "0.0.0.0:4328"}
  influxdb: {endpoint: "0.0.0.0:8086"}
  host:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
  nginx:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    urls: ["http://web:8080/nginx_status"]
  dns_query:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    servers: ["resolver:5300"]
  # The logins are the public ones of OPI's demonstration images.
  spdk:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    endpoint: http://spdk:9009
    username: spdkuser
    password: spdkpass
  redfish:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
    targets: [{endpoint: "${env:RACKTEL_BMC:-http://bmc:8000}"}]
    username: ${env:RACKTEL_BMC_USERNAME:-}
    password: ${env:RACKTEL_BMC_PASSWORD:-}
    tls:
      ca_file: ${env:RACKTEL_BMC_CA_FILE:-}
      insecure_skip_verify: ${env:RACKTEL_BMC_SKIP_VERIFY:-false}
  events: {storage: file_storage}

processors:
  log_labels: {} # only `events` may make events
  rollup: {}
  resource/simulated-spdk:
    unless: ${env:RACKTEL_REAL_SPDK:-}
    attributes: &simulated [{key: racktel.simulated, value: true, action: upsert}]
  resource/simulated-bmc:
    unless: ${env:RACKTEL_REAL_BMC:-}
    attributes: *simulated

exporters:
  otlp_http/cluster:
    endpoint: http://cluster:4338
    compression: zstd
    sending_queue: {storage: file_storage}
    retry_on_failure: {max_interval: 5s}

extensions:
  file_storage: {}
  health_check: {endpoint: "0.0.0.0:13133"}

service:
  extensions: [file_storage, health_check]
  pipelines:
    metrics:
      receivers: [otlp, influxdb, host, nginx, dns_query]
      processors: [rollup]
      exporters: [otlp_http/cluster]
    metrics/spdk:
      receivers: [spdk]
      processors: [resource/simulated-spdk]
      exporters: [otlp_http/cluster]
    metrics/bmc:
      receivers: [redfish]
      processors: [resource/simulated-bmc]
      exporters: [otlp_http/cluster]
    logs: {receivers: [otlp, events], processors: [log_labels], exporters: [otlp_http/cluster]}
    logs/bmc:
      receivers: [redfish]
      processors: [resource/simulated-bmc, log_labels]
      exporters: [otlp_http/cluster]
    traces: {receivers: [otlp], exporters: [otlp_http/cluster]}
