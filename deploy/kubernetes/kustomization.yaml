# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [namespace.yaml, network-policy.yaml, cluster.yaml, node.yaml]
images:
  # Build deploy/Dockerfile, push it to your registry, and name it here.
  - {name: racktel, newName: racktel, newTag: local}
