# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: comeagain

resources:
  - namespace.yaml
  - proxy.yaml
  - valkey.yaml
  - vllm.yaml
  # Needs the Prometheus Operator.
  - service-monitor.yaml

patches:
  # Without this line, the slim image only scores answers.
  - path: reprompting.yaml

images:
  - name: comeagain
    newName: registry.example.com/comeagain

secretGenerator:
  - name: comeagain
    envs: [secrets.env]
