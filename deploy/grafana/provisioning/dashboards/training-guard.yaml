apiVersion: 1
providers:
  - name: training-guard
    folder: training-guard
    type: file
    options:
      path: /etc/grafana/dashboards
