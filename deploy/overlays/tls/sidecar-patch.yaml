# For each application that has the sidecar of ../../kubernetes/sidecar.yaml:
#   kubectl patch deployment NAME --patch-file deploy/overlays/tls/sidecar-patch.yaml
spec:
  template:
    spec:
      initContainers:
        - name: racktel
          env:
            # A variable can refer only to those before it, and a patch puts its own first.
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: RACKTEL_NODE, value: "https://$(HOST_IP):4328"}
            - {name: RACKTEL_NODE_TLS_NAME, value: racktel-node}
            - {name: RACKTEL_NODE_TLS_CA, value: /etc/racktel-tls/ca.crt}
            - {name: RACKTEL_NODE_TLS_CERT, value: /etc/racktel-tls/tls.crt}
            - {name: RACKTEL_NODE_TLS_KEY, value: /etc/racktel-tls/tls.key}
          volumeMounts: [{name: racktel-tls, mountPath: /etc/racktel-tls, readOnly: true}]
      volumes: [{name: racktel-tls, secret: {secretName: racktel-sidecar-tls}}]
