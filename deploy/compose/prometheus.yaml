global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: baton
    # A service's name resolves to all of its replicas.
    dns_sd_configs:
      - {names: [router], type: A, port: 8000, refresh_interval: 5s}
      - {names: [context, generation], type: A, port: 9001, refresh_interval: 5s}
