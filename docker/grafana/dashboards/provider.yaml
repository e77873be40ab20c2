apiVersion: 1
providers:
  - {name: Retinue, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
