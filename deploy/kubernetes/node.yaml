apiVersion: v1
kind: ConfigMap
metadata: {name: racktel-node, namespace: racktel}
data:
  # Your own settings, merged over the built-in node tier. Variables, such as RACKTEL_BMC_PASSWORD,
  # go in a Secret of the same name. After a change: kubectl -n racktel rollout restart daemonset
  node.yaml: |
    processors:
      memory_limiter: {limit_mib: 480}  # under the container's limit
    #receivers:
    #  daos: {collection_interval: 2s}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: racktel-node, namespace: racktel}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: node}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "13133"}
    spec:
      hostIPC: true # DAOS's segments
      hostPID: true # whether their processes still run, and the host's mounts
      hostNetwork: true # the host's interfaces and sockets
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false # they would set variables that begin with RACKTEL_
      tolerations: [{operator: Exists}]
      containers:
        - name: racktel
          image: racktel:local
          args: [run, node, /etc/racktel/node.yaml]
          envFrom: [{secretRef: {name: racktel-node, optional: true}}]
          env:
            - {name: RACKTEL_HOST, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: RACKTEL_OTLP_HTTP, value: "[$(HOST_IP)]:4328"}
            - {name: RACKTEL_STATUS, value: "[$(HOST_IP)]:13133"}
            - {name: RACKTEL_CLUSTER, value: "http://racktel-cluster.racktel.svc:4338"}
            - {name: RACKTEL_ROOT, value: /host}
            - {name: RACKTEL_SPDK, value: "unix:///host/var/tmp/spdk.sock"}
          ports:
            - {name: otlp-http, containerPort: 4328}
            - {name: status, containerPort: 13133}
          startupProbe: {httpGet: {path: /, port: status}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 150}
          # Two minutes of patience: on a saturated host a restart would only add to the load.
          livenessProbe: {httpGet: {path: /live, port: status}, periodSeconds: 20, timeoutSeconds: 20, failureThreshold: 6}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            # Kubernetes gives added capabilities only to user 0, which here has no other.
            runAsUser: 0
            capabilities: {drop: [ALL], add: [IPC_OWNER]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/racktel}
            - {name: job-notes, mountPath: /var/lib/racktel/job-notes, readOnly: true}
            - {name: config, mountPath: /etc/racktel, readOnly: true}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: state, hostPath: {path: /var/lib/racktel-node, type: DirectoryOrCreate}}
        # Where Slurm's hooks on the host leave their notes.
        - {name: job-notes, hostPath: {path: /var/lib/racktel/job-notes, type: DirectoryOrCreate}}
        - {name: config, configMap: {name: racktel-node}}
