apiVersion: apps/v1
kind: DaemonSet
metadata: {name: racktel-node, namespace: racktel}
spec:
  template:
    spec:
      containers:
        - name: racktel
          args: [run, node, /etc/racktel-listener/tls.yaml, /etc/racktel/node.yaml]
          env:
            - {name: RACKTEL_CLUSTER, value: "https://racktel-cluster.racktel.svc:4338"}
            - {name: RACKTEL_TLS_CA, value: /etc/racktel-tls/ca.crt}
            - {name: RACKTEL_TLS_CERT, value: /etc/racktel-tls/tls.crt}
            - {name: RACKTEL_TLS_KEY, value: /etc/racktel-tls/tls.key}
          volumeMounts:
            - {name: tls, mountPath: /etc/racktel-tls, readOnly: true}
            - {name: listener, mountPath: /etc/racktel-listener, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: racktel-node-tls}}
        - {name: listener, configMap: {name: racktel-node-tls}}
