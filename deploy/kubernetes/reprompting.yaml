# Asks flagged prompts again. Each replica then loads the entailment and attribution models.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: comeagain
spec:
  template:
    spec:
      containers:
        - name: proxy
          image: comeagain:0.1.0-models
          env:
            - {name: COMEAGAIN_REPROMPT, value: on-flag}
            - {name: OMP_NUM_THREADS, value: "2"}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 6Gi}
