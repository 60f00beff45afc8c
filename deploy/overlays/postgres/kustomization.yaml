# The TLS overlay, with a job store that all replicas share, and the portal.
# It needs the Secret `racktel-jobs`, with the keys `database-password` and `portal-password`.
# For a database of your own, drop postgres.yaml and change RACKTEL_JOBS_DB in cluster-patch.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../tls, postgres.yaml, portal.yaml]
configMapGenerator:
  - {name: racktel-jobs, namespace: racktel, files: [jobs.yaml]}
patches:
  - path: cluster-patch.yaml
  - path: stateful-patch.yaml
    target: {kind: Deployment, name: racktel-cluster}
    options: {allowKindChange: true}
  # Replicas that are left from an earlier `apply` without this overlay must get no part of a job.
  - target: {kind: Service, name: racktel-cluster}
    patch: |
      - {op: add, path: /spec/selector/racktel-jobs, value: kept}
