# Takes OTLP from the example application and from yours, and reads the application's memory.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}
  daos:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}

processors:
  resource/simulated:
    attributes: [{key: racktel.simulated, value: true, action: upsert}]

exporters:
  otlp_http/node:
    endpoint: http://node1:4328
    compression: zstd
    sending_queue: {storage: file_storage}
    retry_on_failure: {max_interval: 5s}

extensions:
  file_storage: {}
  health_check: {endpoint: "0.0.0.0:13134"}

service:
  extensions: [file_storage, health_check]
  pipelines:
    metrics: {receivers: [otlp], exporters: [otlp_http/node]}
    metrics/simulated:
      receivers: [daos]
      processors: [resource/simulated]
      exporters: [otlp_http/node]
    logs: {receivers: [otlp], exporters: [otlp_http/node]}
    traces: {receivers: [otlp], exporters: [otlp_http/node]}
