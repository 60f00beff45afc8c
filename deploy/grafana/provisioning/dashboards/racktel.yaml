apiVersion: 1
providers:
  - name: racktel
    folder: racktel
    type: file
    options: {path: /etc/grafana/dashboards}
