scrape_configs:
  - job_name: lexome
    scrape_interval: 15s
    authorization:
      credentials_file: /run/secrets/read_token
    static_configs:
      - targets: ["server:9464"]
