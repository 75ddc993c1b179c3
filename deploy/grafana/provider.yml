apiVersion: 1
providers:
  - name: comeagain
    type: file
    options:
      path: /etc/grafana/dashboards
