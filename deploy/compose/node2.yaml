# A storage server that also runs a job.
receivers:
  host:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
  daos:
    collection_interval: ${env:RACKTEL_INTERVAL:-10s}
  events: {storage: file_storage}

processors:
  log_labels: {} # the cluster tier takes events only from a node that has it
  rollup: {}
  resource/simulated:
    attributes: [{key: racktel.simulated, value: true, action: upsert}]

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
    metrics: {receivers: [host], exporters: [otlp_http/cluster]}
    metrics/simulated:
      receivers: [daos]
      processors: [resource/simulated, rollup]
      exporters: [otlp_http/cluster]
    logs: {receivers: [events], processors: [log_labels], exporters: [otlp_http/cluster]}
