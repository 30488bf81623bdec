global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: baton
    # Only an admin gets the series of every team.
    authorization: {credentials_file: admin/key}
    # A service's name resolves to all of its replicas.
    dns_sd_configs:
      - {names: [router], type: A, port: 8000, refresh_interval: 5s}

  - job_name: baton-workers
    # Alerts and dashboard tell clusters apart by their job.
    relabel_configs:
      - {target_label: job, replacement: baton}
    dns_sd_configs:
      - {names: [context, generation], type: A, port: 9001, refresh_interval: 5s}
