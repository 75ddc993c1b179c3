#!/bin/sh
# Prints the rules and alerts as the Prometheus Operator wants them. Pipe it to: kubectl apply -f -
set -eu
cat <<HEADER
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: comeagain, namespace: comeagain}
spec:
HEADER
sed 's/^/  /' "$(dirname "$0")/../prometheus/rules.yml"
