apiVersion: v1
kind: ConfigMap
metadata: {name: racktel-cluster, namespace: racktel}
data:
  # No disk queue: a node is acknowledged once the store has its data, so a replica may go at any
  # time. The store needs an out-of-order window, as in deploy/prometheus/prometheus.yml.
  cluster.yaml: |
    receivers:
      otlp:
        protocols:
          http:
            endpoint: "[${env:POD_IP}]:4338"
            tls:
              cert_file: ${env:RACKTEL_TLS_CERT:-}
              key_file: ${env:RACKTEL_TLS_KEY:-}
              client_ca_file: ${env:RACKTEL_TLS_CA:-}
    processors:
      memory_limiter: {}
      job_labels: {}
    exporters:
      prometheus_remote_write:
        endpoint: ${env:RACKTEL_REMOTE_WRITE}
        sample_future_limit: 10m
      otlp_http/backend:
        only_if: ${env:RACKTEL_BACKEND:-}
        endpoint: ${env:RACKTEL_BACKEND:-}
        headers:
          Authorization: ${env:RACKTEL_BACKEND_AUTHORIZATION:-}
      # Without a backend, logs and traces end here, as a line in the log for each batch.
      debug: {sampling_initial: 1, sampling_thereafter: 0}
    extensions:
      health_check: {endpoint: "[${env:POD_IP}]:13135"}
    service:
      extensions: [health_check]
      pipelines:
        metrics:
          receivers: [otlp]
          processors: [memory_limiter, job_labels]
          exporters: [prometheus_remote_write, otlp_http/backend]
        logs: &forward
          receivers: [otlp]
          processors: [memory_limiter]
          exporters: [debug, otlp_http/backend]
        traces: *forward
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: racktel-cluster, namespace: racktel}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector:
    matchLabels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: cluster}
  template:
    metadata:
      labels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: cluster}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "13135"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/component: cluster}}
      containers:
        - name: racktel
          image: racktel:local
          args: [run, /etc/racktel/cluster.yaml]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: RACKTEL_REMOTE_WRITE, value: "http://prometheus.monitoring.svc:9090/api/v1/write"}
            # Refuses a job store in SQLite, of which each replica would have its own half.
            - {name: RACKTEL_REPLICATED, value: "true"}
          envFrom: [{secretRef: {name: racktel-cluster, optional: true}}]
          ports:
            - {name: otlp-http, containerPort: 4338}
            - {name: status, containerPort: 13135}
          startupProbe: {httpGet: {path: /, port: status}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /, port: status}, timeoutSeconds: 5}
          # Two minutes of patience: on a saturated host a restart would only add to the load.
          livenessProbe: {httpGet: {path: /live, port: status}, periodSeconds: 20, timeoutSeconds: 20, failureThreshold: 6}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: config, mountPath: /etc/racktel, readOnly: true}]
      volumes: [{name: config, configMap: {name: racktel-cluster}}]
---
apiVersion: v1
kind: Service
metadata: {name: racktel-cluster, namespace: racktel}
spec:
  selector: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: cluster}
  sessionAffinity: ClientIP # a series of deltas is added up by one replica
  ports: [{name: otlp-http, port: 4338, targetPort: otlp-http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: racktel-cluster, namespace: racktel}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: cluster}
