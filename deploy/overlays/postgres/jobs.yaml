# Merged over the cluster tier. While the database is away, jobs' data waits on the replica's disk,
# and metrics go on.
receivers:
  otlp:
    protocols:
      http: {include_metadata: true}  # for log_labels
processors:
  log_labels: {behind_nodes: true}
exporters:
  job_store:
    url: ${env:RACKTEL_JOBS_DB}
    sending_queue: {storage: file_storage}
extensions:
  file_storage: {}
  basicauth:
    htpasswd: {inline: "admin:{PLAIN}${env:RACKTEL_PORTAL_PASSWORD}"}
  portal:
    endpoint: 0.0.0.0:8080  # `kubectl port-forward` comes by loopback
    url: ${env:RACKTEL_JOBS_DB}
    tls: {cert_file: "${env:RACKTEL_TLS_CERT}", key_file: "${env:RACKTEL_TLS_KEY}"}
    auth: {authenticator: basicauth}
    administrators: [admin]
  job_mail:  # silent until its variables are set; see docs/mail.md
    url: ${env:RACKTEL_JOBS_DB}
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
    metrics/jobs:
      receivers: [otlp]
      processors: [memory_limiter, job_labels]
      exporters: [job_store]
    logs/events:
      receivers: [otlp]
      processors: [memory_limiter, log_labels]
      exporters: [job_store]
