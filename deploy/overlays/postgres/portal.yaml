apiVersion: v1
kind: Service
metadata: {name: racktel-portal, namespace: racktel}
spec:
  selector: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: cluster, racktel-jobs: kept}
  ports: [{name: portal, port: 8080, targetPort: portal}]
---
# The portal has a login of its own, so any ingress controller may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: racktel-portal, namespace: racktel}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: cluster}
  policyTypes: [Ingress]
  ingress: [{ports: [{port: 8080}]}]
