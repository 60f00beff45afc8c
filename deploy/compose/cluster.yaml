# Each store has its own queue on disk, so one that is down holds up no other.
receivers:
  otlp:
    protocols:
      http: {endpoint: "0.0.0.0:4338", include_metadata: true} # for log_labels
  node_verdicts: # for the alerts NodeFaulty and NodeSlow
    only_if: ${env:RACKTEL_NODE_VERDICTS:-on}

processors:
  log_labels: {behind_nodes: true}
  resourcedetection: {detectors: [cluster], cluster_name: demo}

exporters:
  prometheus_remote_write:
    endpoint: http://prometheus:9090/api/v1/write
    send_metadata: true
    sample_age_limit: 5h45m # just under the out-of-order window in prometheus.yml
    sample_future_limit: 10m
    sending_queue: {storage: file_storage}
    retry_on_failure: {max_interval: 5s}
  influxdb:
    endpoint: http://influxdb:8086
    v1_compatibility: {enabled: true, db: racktel}
    sending_queue: {storage: file_storage}
    retry_on_failure: {max_interval: 5s}
  job_store: {}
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
  # Of logs, the stack keeps only events: without a backend, each batch is one line in this log.
  debug:
    sampling_initial: 1
    sampling_thereafter: 0

extensions:
  file_storage: {}
  health_check: {endpoint: "0.0.0.0:13135"}
  basicauth:
    htpasswd: {inline: "admin:{PLAIN}${env:RACKTEL_PORTAL_PASSWORD:-racktel}"}
  portal:
    endpoint: 0.0.0.0:8080
    auth: {authenticator: basicauth}
    administrators: [admin]
  job_mail: # silent until its variables are set; see docs/mail.md
    sender: ${env:RACKTEL_MAIL_FROM:-}
    domain: ${env:RACKTEL_MAIL_DOMAIN:-}
    smtp:
      url: ${env:RACKTEL_SMTP:-smtp://localhost}
      username: ${env:RACKTEL_SMTP_USERNAME:-}
      password: ${env:RACKTEL_SMTP_PASSWORD:-}
      tls: {ca_file: "${env:RACKTEL_SMTP_CA_FILE:-}"}
    digest:
      enabled: ${env:RACKTEL_MAIL_DIGEST:-false}
    alerts:
      owner: ${env:RACKTEL_MAIL_ALERTS:-false}
      webhook: ${env:RACKTEL_ALERT_WEBHOOK:-}

service:
  extensions: [file_storage, health_check, basicauth, portal, job_mail]
  pipelines:
    metrics:
      receivers: [otlp, node_verdicts]
      processors: [resourcedetection]
      exporters: [prometheus_remote_write, influxdb, job_store, otlp_http/backend]
    logs:
      receivers: [otlp]
      processors: [resourcedetection, log_labels]
      exporters: [debug, job_store, otlp_http/backend]
    traces: {receivers: [otlp], exporters: [debug, otlp_http/jaeger, otlp_http/backend]}
