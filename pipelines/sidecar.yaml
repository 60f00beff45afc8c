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

processors:
  memory_limiter:
    limit_mib: ${env:RACKTEL_MEMORY_MIB:-512}
  resourcedetection:
    detectors: [env, system, cluster, kubernetes]
    kubernetes: {instance_id: true}

exporters:
  otlp_http/node:
    endpoints: ${env:RACKTEL_NODE:-http://localhost:4328}
    compression: zstd
    tls:
      ca_file: ${env:RACKTEL_NODE_TLS_CA:-}
      cert_file: ${env:RACKTEL_NODE_TLS_CERT:-}
      key_file: ${env:RACKTEL_NODE_TLS_KEY:-}
      server_name_override: ${env:RACKTEL_NODE_TLS_NAME:-}

extensions:
  health_check:
    endpoint: ${env:RACKTEL_STATUS:-localhost:13134}

service:
  extensions: [health_check]
  pipelines:
    metrics:
      receivers: [otlp, daos]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_http/node]
    logs: &forward
      receivers: [otlp]
      processors: [memory_limiter, resourcedetection]
      exporters: [otlp_http/node]
    traces: *forward
