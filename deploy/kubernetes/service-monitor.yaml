# Each Service's name becomes the `job` label.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: comeagain
spec:
  selector:
    matchExpressions:
      - {key: app, operator: In, values: [comeagain, vllm]}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
