# An application with its sidecar, to copy from. It needs Kubernetes 1.29 or later, which starts
# such a container before the application and stops it after.
apiVersion: apps/v1
kind: Deployment
metadata: {name: simulated-solver}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: simulated-solver}}
  template:
    metadata: {labels: {app.kubernetes.io/name: simulated-solver}}
    spec:
      # A pod shares its IPC namespace already. Segments are known by process id, so share those.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        # With the application's user, the sidecar needs no capability to read its segments.
        runAsUser: 10001
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: racktel
          image: racktel:local
          restartPolicy: Always
          args: [run, sidecar]
          env:
            - {name: RACKTEL_HOST, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # Without these, the replicas of an application could not be told apart.
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            # With IPv6, put the address in brackets.
            - {name: RACKTEL_NODE, value: "http://$(HOST_IP):4328"}
            - {name: RACKTEL_STATUS, value: "[$(POD_IP)]:13134"}
            - {name: RACKTEL_SIDECAR_DAOS, value: "true"}
            - {name: RACKTEL_MEMORY_MIB, value: "224"} # under the limit below
          startupProbe: {httpGet: {path: /, port: 13134}, periodSeconds: 1, failureThreshold: 120}
          # Two minutes of patience: on a saturated host a restart would only add to the load.
          livenessProbe: {httpGet: {path: /live, port: 13134}, periodSeconds: 20, timeoutSeconds: 20, failureThreshold: 6}
          resources:
            requests: {cpu: 20m, memory: 96Mi}
            limits: {memory: 256Mi}
          securityContext:
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          volumeMounts: [{name: racktel, mountPath: /var/lib/racktel}]
      containers:
        - name: application
          image: racktel:local
          command: [python, -m, racktel.demo.application]
          env: [{name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://localhost:4317"}]
          securityContext:
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
      volumes: [{name: racktel, emptyDir: {}}]
