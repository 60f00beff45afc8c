# Each store has its own queue on disk, so one that is down holds up no other.
receivers:
  otlp:
    protocols:
      http: {endpoint: "0.0.0.0:4338"}

exporters:
  prometheus_remote_write:
    endpoint: http://prometheus:9090/api/v1/write
    send_metadata: true
    sending_queue: {storage: file_storage}
    retry_on_failure: {max_interval: 5s}
  influxdb:
    endpoint: http://influxdb:8086
    v1_compatibility: {enabled: true, db: racktel}
    sending_queue: {storage: file_storage}
    retry_on_failure: {max_interval: 5s}
  otlp_http/jaeger:
    only_if: ${env:RACKTEL_JAEGER:-}
    endpoint: ${env:RACKTEL_JAEGER:-}
    best_effort: true
  otlp_http/backend:
    only_if: ${env:RACKTEL_BACKEND:-}
    endpoint: ${env:RACKTEL_BACKEND:-}
    headers:
      Authorization: ${env:RACKTEL_BACKEND_AUTHORIZATION:-}
    sending_queue: {storage: file_storage}
  # The stack has no store for logs: without a backend, each batch is one line in this log.
  debug:
    sampling_initial: 1
    sampling_thereafter: 0

extensions:
  file_storage: {}
  health_check: {endpoint: "0.0.0.0:13135"}

service:
  extensions: [file_storage, health_check]
  pipelines:
    metrics: {receivers: [otlp], exporters: [prometheus_remote_write, influxdb, otlp_http/backend]}
    logs: {receivers: [otlp], exporters: [debug, otlp_http/backend]}
    traces: {receivers: [otlp], exporters: [debug, otlp_http/jaeger, otlp_http/backend]}
