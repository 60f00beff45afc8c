groups:
  # `rollup` gives one set of series for each job on each host. Take the rate first and sum after:
  # a sum of totals would fall whenever a host leaves the job.
  - name: racktel-jobs
    rules:
      - record: jobid:client_pool_xferred_fetch:rate1m
        expr: sum by (cluster, jobid) (rate(client_pool_xferred_fetch[1m]))
      - record: jobid:client_pool_xferred_update:rate1m
        expr: sum by (cluster, jobid) (rate(client_pool_xferred_update[1m]))
      - record: jobid:client_hosts:count
        expr: count by (cluster, jobid) (count by (cluster, jobid, host) (client_started_at))

  - name: racktel-hosts
    rules:
      # It carries its own value forward for a day, so that no long range has to be read.
      - record: host:racktel_last_seen:timestamp
        expr: >-
          max by (cluster, host) (timestamp(racktel_source_up))
          or host:racktel_last_seen:timestamp > time() - 86400
