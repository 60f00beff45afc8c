# Start Prometheus with --web.enable-remote-write-receiver: the cluster tier writes to it.
global:
  scrape_interval: 10s
  evaluation_interval: 10s

storage:
  tsdb:
    # After a failover, a replica's backlog is older than what the others have written since.
    # Make this as long as the longest outage whose data you want to keep.
    out_of_order_time_window: 6h

rule_files: [alerts.yml, recording.yml]

scrape_configs:
  # The collectors' own health does not travel through the pipeline that it describes.
  - job_name: racktel
    static_configs:
      - {targets: ["sidecar:13134"], labels: {tier: sidecar}}
      - {targets: ["node1:13133", "node2:13133"], labels: {tier: node}}
      - {targets: ["cluster:13135"], labels: {tier: cluster}}
