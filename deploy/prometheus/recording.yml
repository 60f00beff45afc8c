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
      # A BMC may be read from elsewhere, and answers while its host is dead.
      - record: host:racktel_last_seen:timestamp
        expr: >-
          max by (cluster, host) (timestamp(racktel_source_up{receiver!~"redfish.*", host!=""}))
          or host:racktel_last_seen:timestamp > time() - 86400

  # When each fault was last seen. Silence is no cure: a fault stays for a day, unless its part is
  # seen to be well, or its source has answered for five minutes without naming the part.
  - name: racktel-faults
    rules:
      - record: instance:racktel_source_steady:up
        expr: >-
          min by (cluster, instance) (min_over_time(racktel_source_up{receiver=~"(redfish|spdk).*"}[5m])) == 1
          and on (cluster, instance) racktel_source_up
          and on (cluster, instance) racktel_source_up offset 5m
      - record: part:redfish_unhealthy:timestamp
        expr: >-
          (max without (jobid) (redfish_health) > 0) * 0 + time()
          or (
            part:redfish_unhealthy:timestamp > time() - 86400
            unless max without (jobid) (redfish_health)
            unless on (cluster, instance) instance:racktel_source_steady:up
          )
      - record: part:redfish_failure_predicted:timestamp
        expr: >-
          (max without (jobid) (redfish_failure_predicted) > 0) * 0 + time()
          or (
            part:redfish_failure_predicted:timestamp > time() - 86400
            unless max without (jobid) (redfish_failure_predicted)
            unless on (cluster, instance) instance:racktel_source_steady:up
          )
      - record: raid:spdk_raid_degraded:timestamp
        expr: >-
          (max without (jobid) (spdk_raid_degraded) > 0) * 0 + time()
          or (
            raid:spdk_raid_degraded:timestamp > time() - 86400
            unless max without (jobid) (spdk_raid_degraded)
            unless on (cluster, instance) instance:racktel_source_steady:up
          )
      - record: port:node_infiniband_active:timestamp
        expr: >-
          (max without (jobid) (node_infiniband_state_id) == 4) * 0 + time()
          or port:node_infiniband_active:timestamp > time() - 86400
