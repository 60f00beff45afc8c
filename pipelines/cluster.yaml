# Takes what the nodes send, serves it at /metrics, and forwards everything if RACKTEL_BACKEND is
# set. Nodes on other hosts need RACKTEL_OTLP_HTTP=0.0.0.0:4338.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:RACKTEL_OTLP_GRPC:-localhost:4337}
      http:
        endpoint: ${env:RACKTEL_OTLP_HTTP:-localhost:4338}

exporters:
  prometheus:
    endpoint: ${env:RACKTEL_PROMETHEUS:-localhost:8889}
  otlp_http/backend:
    only_if: ${env:RACKTEL_BACKEND:-}
    endpoint: ${env:RACKTEL_BACKEND:-}
    headers:
      Authorization: ${env:RACKTEL_BACKEND_AUTHORIZATION:-}
  # Without a backend, logs and traces end here, as a line in the log for each batch.
  debug:
    sampling_initial: 1
    sampling_thereafter: 0

service:
  pipelines:
    metrics: {receivers: [otlp], exporters: [prometheus, otlp_http/backend]}
    logs: {receivers: [otlp], exporters: [debug, otlp_http/backend]}
    traces: {receivers: [otlp], exporters: [debug, otlp_http/backend]}
