# The cluster tier becomes a StatefulSet, so that each replica has a disk for the job store's queue.
- {op: replace, path: /kind, value: StatefulSet}
- {op: remove, path: /spec/strategy}
- {op: add, path: /spec/serviceName, value: racktel-cluster}
- {op: add, path: /spec/podManagementPolicy, value: Parallel}
- op: add
  path: /spec/volumeClaimTemplates
  value:
    - metadata: {name: queue}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 4Gi}}}
