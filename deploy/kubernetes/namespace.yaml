apiVersion: v1
kind: Namespace
metadata:
  name: racktel
  labels:
    # The node tier shares the host's namespaces, which no stricter level allows.
    pod-security.kubernetes.io/enforce: privileged
