# Merged over the cluster tier. A node is acknowledged once the database has its data, so a
# replica may go at any time; while the database is away, the data waits on the nodes.
exporters:
  job_store:
    url: ${env:RACKTEL_JOBS_DB}
extensions:
  basicauth:
    htpasswd: {inline: "admin:${env:RACKTEL_PORTAL_PASSWORD}"}
  portal:
    endpoint: 0.0.0.0:8080  # `kubectl port-forward` comes by loopback
    url: ${env:RACKTEL_JOBS_DB}
    tls: {cert_file: "${env:RACKTEL_TLS_CERT}", key_file: "${env:RACKTEL_TLS_KEY}"}
    auth: {authenticator: basicauth}
    administrators: [admin]
service:
  extensions: [health_check, basicauth, portal]
  pipelines:
    metrics/jobs:
      receivers: [otlp]
      processors: [memory_limiter, job_labels]
      exporters: [job_store]
