apiVersion: apps/v1
kind: Deployment
metadata: {name: racktel-cluster, namespace: racktel}
spec:
  template:
    spec:
      containers:
        - name: racktel
          env:
            - {name: RACKTEL_TLS_CA, value: /etc/racktel-tls/ca.crt}
            - {name: RACKTEL_TLS_CERT, value: /etc/racktel-tls/tls.crt}
            - {name: RACKTEL_TLS_KEY, value: /etc/racktel-tls/tls.key}
          volumeMounts: [{name: tls, mountPath: /etc/racktel-tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: racktel-cluster-tls}}]
