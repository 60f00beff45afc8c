apiVersion: apps/v1
kind: Deployment
metadata: {name: racktel-cluster, namespace: racktel}
spec:
  template:
    metadata: {labels: {racktel-jobs: kept}}
    spec:
      securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: racktel
          args: [run, /etc/racktel/cluster.yaml, /etc/racktel-jobs/jobs.yaml]
          env:
            - {name: RACKTEL_JOBS_DB, value: "postgresql://racktel@racktel-postgres.racktel.svc/racktel"}
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: racktel-jobs, key: database-password}}
            - name: RACKTEL_PORTAL_PASSWORD
              valueFrom: {secretKeyRef: {name: racktel-jobs, key: portal-password}}
          ports: [{name: portal, containerPort: 8080}]
          volumeMounts:
            - {name: jobs, mountPath: /etc/racktel-jobs, readOnly: true}
            - {name: queue, mountPath: /var/lib/racktel}
      volumes: [{name: jobs, configMap: {name: racktel-jobs}}]
