# prometheus --config.file=serving/prometheus.yml
scrape_configs:
  - job_name: mammo
    metrics_path: /monitoring/prometheus/metrics
    # Prometheus 3 refuses an answer of unknown content type without this.
    fallback_scrape_protocol: PrometheusText0.0.4
    static_configs:
      - targets: ["127.0.0.1:8501"]
