apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: valkey
spec:
  serviceName: valkey
  selector:
    matchLabels: {app: valkey}
  template:
    metadata:
      labels: {app: valkey}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: valkey
          image: valkey/valkey:8.1
          # With every write synced, acknowledged feedback also survives the loss of this pod.
          args: [--appendonly, "yes", --appendfsync, always, --maxmemory, 2gb, --requirepass, "$(PASSWORD)"]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: comeagain, key: valkey-password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
          resources:
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
spec:
  clusterIP: None
  selector: {app: valkey}
  ports:
    - {name: valkey, port: 6379}
