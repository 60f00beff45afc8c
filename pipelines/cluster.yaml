# Takes what the nodes send, serves it at /metrics, keeps each job's record, and forwards to
# whichever of RACKTEL_REMOTE_WRITE and RACKTEL_BACKEND is set.
# To be reached from other hosts it needs RACKTEL_OTLP_HTTP=0.0.0.0:4338.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:RACKTEL_OTLP_GRPC:-localhost:4337}
        include_metadata: true  # for log_labels
        tls: &tls
          cert_file: ${env:RACKTEL_TLS_CERT:-}
          key_file: ${env:RACKTEL_TLS_KEY:-}
          client_ca_file: ${env:RACKTEL_TLS_CA:-}
      http:
        endpoint: ${env:RACKTEL_OTLP_HTTP:-localhost:4338}
        include_metadata: true
        tls: *tls
  node_verdicts:
    only_if: ${env:RACKTEL_NODE_VERDICTS:-on}
    url: ${env:RACKTEL_JOBS_DB:-}

processors:
  memory_limiter:
    limit_mib: ${env:RACKTEL_MEMORY_MIB:-0}  # 0: most of what the machine or the cgroup has
  job_labels:
  log_labels: {behind_nodes: true}

exporters:
  prometheus:
    only_if: ${env:RACKTEL_PROMETHEUS:-on}
    endpoint: ${env:RACKTEL_PROMETHEUS:-localhost:8889}
  prometheus_remote_write:
    only_if: ${env:RACKTEL_REMOTE_WRITE:-}
    endpoints: ${env:RACKTEL_REMOTE_WRITE:-}
    sending_queue: {storage: file_storage}
  otlp_http/backend:
    only_if: ${env:RACKTEL_BACKEND:-}
    endpoints: ${env:RACKTEL_BACKEND:-}
    headers:
      Authorization: ${env:RACKTEL_BACKEND_AUTHORIZATION:-}
    sending_queue: {storage: file_storage}
  job_store:
    url: ${env:RACKTEL_JOBS_DB:-}
    rules: ${env:RACKTEL_JOB_RULES:-}
    sending_queue: {storage: file_storage}
  log_store:
    unless: ${env:RACKTEL_BACKEND:-}
    name: cluster
    max_bytes: ${env:RACKTEL_LOGS_MAX_BYTES:-1GiB}
    max_age: ${env:RACKTEL_LOGS_MAX_AGE:-7d}
  # Without a backend, traces end here, as a line in the log for each batch.
  debug:
    sampling_initial: 1
    sampling_thereafter: 0

extensions:
  file_storage: {subdirectory: cluster}
  health_check:
    endpoint: ${env:RACKTEL_STATUS:-localhost:13135}
  portal:
    only_if: ${env:RACKTEL_PORTAL:-on}
    endpoint: ${env:RACKTEL_PORTAL:-localhost:8080}
    url: ${env:RACKTEL_JOBS_DB:-}
    munge:
      enabled: ${env:RACKTEL_MUNGE:-false}
      socket: ${env:RACKTEL_MUNGE_SOCKET:-}
      administrators: [root, slurm, "${env:RACKTEL_ADMINISTRATORS:-}"]
    slurm_coordinators: ${env:RACKTEL_MUNGE:-false}
  job_mail:
    url: ${env:RACKTEL_JOBS_DB:-}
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
  extensions: [file_storage, health_check, portal, job_mail]
  pipelines:
    metrics:
      receivers: [otlp, node_verdicts]
      processors: [memory_limiter, job_labels]
      exporters: [prometheus, prometheus_remote_write, otlp_http/backend, job_store]
    logs:
      receivers: [otlp]
      processors: [memory_limiter, log_labels]
      exporters: [log_store, otlp_http/backend, job_store]
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [debug, otlp_http/backend]
