# A coordinator, Prometheus and Grafana on one machine. See docs/reference/chart.md.
name: training-guard

services:
  coordinator:
    image: training-guard:0.1.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: coordinator
    environment:
      GUARD_TOKEN: ${GUARD_TOKEN:?set it to a secret for the training jobs}
      GUARD_OPERATOR_TOKEN: ${GUARD_OPERATOR_TOKEN:?set it to another secret, for operators}
      GUARD_WEBHOOK: ${GUARD_WEBHOOK:-}
    ports:
      - ${GUARD_BIND:-127.0.0.1}:7450:7450
    volumes:
      - journal:/var/lib/guard
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/guard/deploy/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      # Laid out as in the repository, since the config names the rules by a relative path.
      - ./prometheus/prometheus.yaml:/guard/deploy/prometheus/prometheus.yaml:ro
      - ../helm/training-guard/files/alerts.yaml:/guard/helm/training-guard/files/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ../helm/training-guard/files/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  journal:
  prometheus:
  grafana:
