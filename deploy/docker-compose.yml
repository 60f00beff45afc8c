# The whole stack on one machine. Host readings are real; SPDK, the BMC, DAOS, node3 and the jobs
# are simulated. docs/deployment.md lists the addresses and variables.
name: racktel

x-service: &service
  restart: unless-stopped
  # Only the stack's own names resolve, so that a stopped service is not looked up outside.
  dns: [127.0.0.1]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 10m, max-file: "2"}}

x-check: &check
  interval: 5s
  timeout: 10s
  retries: 6
  start_period: 2m

# Only `image` builds the image, and all others wait for it; `pull_policy` keeps them from looking
# for it in a registry.
x-racktel: &racktel
  <<: *service
  image: racktel:local
  pull_policy: never
  depends_on: &built
    image: {condition: service_completed_successfully}
  read_only: true
  cap_drop: [ALL]
  tmpfs: [/tmp]

x-collector: &collector
  <<: *racktel
  stop_grace_period: 20s
  healthcheck:
    <<: *check
    test:
      - CMD
      - python
      - -Sc
      - >-
        import os, urllib.request;
        urllib.request.urlopen('http://127.0.0.1:' + os.environ['STATUS_PORT'], timeout=8)

x-simulator: &simulator
  <<: *racktel
  entrypoint: [python, -m]

x-node-environment: &node-environment
  STATUS_PORT: 13133
  RACKTEL_INTERVAL: ${RACKTEL_INTERVAL:-10s}

services:
  image:
    <<: *racktel
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: {BASE_IMAGE: "${RACKTEL_BASE_IMAGE:-python:3.12.8-slim-bookworm}"}
    command: [--version]
    restart: "no"
    depends_on: {}

  # An application and its sidecar. They share memory, and process ids, which are its keys.
  sidecar:
    <<: *collector
    command: [run, /etc/racktel/sidecar.yaml]
    ipc: shareable
    environment:
      STATUS_PORT: 13134
      RACKTEL_HOST: node1
      RACKTEL_INTERVAL: ${RACKTEL_INTERVAL:-10s}
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["./compose:/etc/racktel:ro", "sidecar:/var/lib/racktel"]
  application:
    <<: *simulator
    command: [racktel.demo.application]
    ipc: service:sidecar
    pid: service:sidecar
    environment: {OTEL_EXPORTER_OTLP_ENDPOINT: "http://sidecar:4317"}
    depends_on: {sidecar: {condition: service_healthy, restart: true}}
  application-io:
    <<: *simulator
    command: [racktel.demo.rank, simulated-solver, "0"]
    ipc: service:sidecar
    pid: service:sidecar
    depends_on: {sidecar: {condition: service_healthy, restart: true}}

  # A DPU: everything that OPI's Telegraf reads, and Telegraf itself.
  node1:
    <<: *collector
    command: [run, /etc/racktel/node1.yaml]
    environment:
      <<: *node-environment
      RACKTEL_HOST: node1
    volumes: ["./compose:/etc/racktel:ro", "node1:/var/lib/racktel"]
    depends_on:
      <<: *built
      spdk: {condition: service_healthy}
      bmc: {condition: service_healthy}
      web: {condition: service_healthy}
      resolver: {condition: service_healthy}
  spdk:
    <<: *simulator
    command: [racktel.demo.devices, ":9009"]
    healthcheck:
      <<: *check
      test: [CMD, python, -Sc, "import socket; socket.create_connection(('127.0.0.1', 9009))"]
  bmc:
    <<: *simulator
    command: [racktel.demo.devices, ":8000"]
    healthcheck:
      <<: *check
      test: [CMD, python, -Sc, "import socket; socket.create_connection(('127.0.0.1', 8000))"]
  resolver:
    <<: *simulator
    command: [racktel.demo.resolver, ":5300"]
    healthcheck:
      <<: *check
      test: [CMD, grep, -q, ":14B4 ", /proc/net/udp] # the port, in hexadecimal
  web:
    <<: *service
    image: nginx:1.28.0-alpine
    entrypoint: [nginx, -e, stderr, -c, /etc/nginx/status.conf]
    user: "65534:65534"
    read_only: true
    cap_drop: [ALL]
    tmpfs: [/tmp]
    volumes: ["./compose/nginx.conf:/etc/nginx/status.conf:ro"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:8080/nginx_status"]
  telegraf:
    <<: *service
    image: telegraf:1.34.4-alpine
    entrypoint: [telegraf]
    user: "65534:65534"
    hostname: telegraf
    environment:
      RACKTEL_INTERVAL: ${RACKTEL_INTERVAL:-10s}
      RACKTEL_NGINX: http://web:8080/nginx_status
    cap_drop: [ALL]
    volumes: ["./telegraf.conf:/etc/telegraf/telegraf.conf:ro"]
    depends_on: {node1: {condition: service_healthy}}

  # A storage server that also runs a job.
  node2:
    <<: *collector
    command: [run, /etc/racktel/node2.yaml]
    ipc: shareable
    environment:
      <<: *node-environment
      RACKTEL_HOST: node2
    volumes: ["./compose:/etc/racktel:ro", "node2:/var/lib/racktel"]
  daos-engine:
    <<: *simulator
    command: [racktel.demo.daos_engine, "0"]
    ipc: service:node2
    pid: service:node2
    depends_on: {node2: {condition: service_healthy, restart: true}}
  daos-client:
    <<: *simulator
    command: [racktel.demo.rank, simulated-ior, "0"]
    ipc: service:node2
    pid: service:node2
    depends_on: {node2: {condition: service_healthy, restart: true}}

  cluster:
    <<: *collector
    command: [run, /etc/racktel/cluster.yaml]
    environment:
      STATUS_PORT: 13135
      RACKTEL_HOST: cluster
      RACKTEL_BACKEND: ${RACKTEL_BACKEND:-}
      RACKTEL_BACKEND_AUTHORIZATION: ${RACKTEL_BACKEND_AUTHORIZATION:-}
      RACKTEL_PORTAL_PASSWORD: ${RACKTEL_PORTAL_PASSWORD:-racktel}
      RACKTEL_JAEGER: ${RACKTEL_JAEGER-http://jaeger:4318}
      # For mail; each is passed on only if it is set.
      RACKTEL_MAIL_FROM:
      RACKTEL_MAIL_DOMAIN:
      RACKTEL_SMTP:
      RACKTEL_SMTP_USERNAME:
      RACKTEL_SMTP_PASSWORD:
      RACKTEL_SMTP_CA_FILE:
      RACKTEL_MAIL_DIGEST:
      RACKTEL_MAIL_ALERTS:
      RACKTEL_ALERT_WEBHOOK:
    dns: [] # RACKTEL_BACKEND is outside
    depends_on:
      <<: *built
      prometheus: {condition: service_healthy}
      influxdb: {condition: service_healthy}
    extra_hosts: ["host.docker.internal:host-gateway"]
    volumes: ["./compose:/etc/racktel:ro", "cluster:/var/lib/racktel"]
    ports: ["127.0.0.1:8080:8080"]
  jobs:
    <<: *simulator
    command: [racktel.demo.jobs, "http://cluster:4338"]
    stop_signal: SIGINT
    depends_on: {cluster: {condition: service_healthy}}
  node3:
    <<: *simulator
    command: [racktel.demo.hardware, "http://cluster:4338"]
    stop_signal: SIGINT
    depends_on: {cluster: {condition: service_healthy}}

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.enable-remote-write-receiver
      - --enable-feature=native-histograms
    cap_drop: [ALL]
    ports: ["127.0.0.1:9091:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:9090/-/ready"]
  influxdb:
    <<: *service
    image: influxdb:1.8.10
    environment: {INFLUXDB_REPORTING_DISABLED: "true", INFLUXDB_HTTP_LOG_ENABLED: "false"}
    ports: ["127.0.0.1:8086:8086"]
    volumes: ["influxdb:/var/lib/influxdb"]
    healthcheck:
      <<: *check
      test: [CMD, curl, -fsS, "http://127.0.0.1:8086/ping"]
  jaeger:
    <<: *service
    image: jaegertracing/all-in-one:1.62.0
    command: [--memory.max-traces=20000]
    cap_drop: [ALL]
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:14269/"]
  grafana:
    <<: *service
    image: grafana/grafana:11.6.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_USERS_VIEWERS_CAN_EDIT: "true" # for Explore, where the traces are; nothing can be saved
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
    cap_drop: [ALL]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: {prometheus: {condition: service_healthy}}
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes: {sidecar: {}, node1: {}, node2: {}, cluster: {}, prometheus: {}, influxdb: {}, grafana: {}}
