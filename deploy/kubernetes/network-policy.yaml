# Pods of this namespace take no connection but those named here. The node tier is in the host's
# network, where policies do not apply: guard its ports with overlays/tls or the host's firewall.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: racktel-default, namespace: racktel}
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: racktel-cluster, namespace: racktel}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: cluster}
  policyTypes: [Ingress]
  ingress:
    # Nodes send from their hosts' addresses, which no selector names, and which some network
    # plugins keep out of every ipBlock. Where yours allows it, add `from` with the hosts' range.
    - ports: [{port: 4338}]
    - ports: [{port: 13135}]
      from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
