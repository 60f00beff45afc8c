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
    targets: [{endpoint: "http://bmc:8000"}]

processors:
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
    metrics:
      receivers: [otlp, influxdb, host, nginx, dns_query]
      processors: [rollup]
      exporters: [otlp_http/cluster]
    metrics/simulated:
      receivers: [spdk, redfish]
      processors: [resource/simulated]
      exporters: [otlp_http/cluster]
    logs: {receivers: [otlp], exporters: [otlp_http/cluster]}
    traces: {receivers: [otlp], exporters: [otlp_http/cluster]}
