# Runs beside one application: takes its OTLP, and hands it to the node tier.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:RACKTEL_OTLP_GRPC:-localhost:4317}
      http:
        endpoint: ${env:RACKTEL_OTLP_HTTP:-localhost:4318}
  # For an application with an IPC namespace of its own, whose segments the node cannot see.
  daos:
    only_if: ${env:RACKTEL_SIDECAR_DAOS:-}
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}

exporters:
  otlp_http/node:
    endpoint: ${env:RACKTEL_NODE:-http://localhost:4328}
    compression: zstd

service:
  pipelines:
    metrics: {receivers: [otlp, daos], exporters: [otlp_http/node]}
    logs: {receivers: [otlp], exporters: [otlp_http/node]}
    traces: {receivers: [otlp], exporters: [otlp_http/node]}
