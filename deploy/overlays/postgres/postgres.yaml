apiVersion: apps/v1
kind: StatefulSet
metadata: {name: racktel-postgres, namespace: racktel}
spec:
  serviceName: racktel-postgres
  selector:
    matchLabels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: database}
  template:
    metadata:
      labels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: database}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsUser: 999 # the image's `postgres`
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:15.13-bookworm
          env:
            - {name: POSTGRES_USER, value: racktel}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: racktel-jobs, key: database-password}}
            - {name: PGDATA, value: /var/lib/postgresql/data/racktel}
          ports: [{name: postgres, containerPort: 5432}]
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, racktel]}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
          volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: racktel-postgres, namespace: racktel}
spec:
  selector: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: database}
  ports: [{name: postgres, port: 5432, targetPort: postgres}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: racktel-postgres, namespace: racktel}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: database}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 5432}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: racktel, app.kubernetes.io/component: cluster}
