# Mutual TLS from sidecar to node to cluster tier:
#   deploy/overlays/tls/make-secrets FOLDER APPLICATION_NAMESPACE...
#   kubectl apply -k deploy/overlays/tls
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../kubernetes]
configMapGenerator:
  - {name: racktel-node-tls, namespace: racktel, files: [tls.yaml=node-listener.yaml]}
patches:
  - path: cluster-patch.yaml
  - path: node-patch.yaml
