global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ../../helm/training-guard/files/alerts.yaml

scrape_configs:
  - job_name: training-guard  # the alert rules select this name
    static_configs:
      - targets: ["coordinator:9450"]
