# Runs once on each host: reads what the host has, serves it at /metrics, and forwards it if
# RACKTEL_CLUSTER is set. A component whose `only_if` is empty is left out.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:RACKTEL_OTLP_GRPC:-localhost:4327}
      http:
        endpoint: ${env:RACKTEL_OTLP_HTTP:-localhost:4328}
  daos:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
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

exporters:
  prometheus:
    endpoint: ${env:RACKTEL_PROMETHEUS:-localhost:9464}
  otlp_http/cluster:
    only_if: ${env:RACKTEL_CLUSTER:-}
    endpoint: ${env:RACKTEL_CLUSTER:-}
    compression: zstd

service:
  pipelines:
    metrics:
      receivers: [otlp, daos, spdk, redfish]
      exporters: [prometheus, otlp_http/cluster]
    logs: {receivers: [otlp], exporters: [otlp_http/cluster]}
    traces: {receivers: [otlp], exporters: [otlp_http/cluster]}
