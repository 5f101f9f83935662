# One rank in each pod of an indexed Job. Set the image, and make the secret once:
#   openssl rand -hex 32 | kubectl create secret generic fanfold --from-file=secret=/dev/stdin
apiVersion: v1
kind: Service
metadata:
  name: fanfold
spec:
  clusterIP: None
  # Rank 0 must have a name before it is ready, since it waits for the others.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: fanfold
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fanfold
spec:
  completionMode: Indexed
  # These two and FANFOLD_WORLD_SIZE must be equal.
  completions: 4
  parallelism: 4
  # A pod that restarts alone would find nobody to join.
  backoffLimit: 0
  template:
    spec:
      subdomain: fanfold
      restartPolicy: Never
      containers:
        - name: rank
          image: your-image
          ports:
            - containerPort: 7411
          env:
            - name: FANFOLD_WORLD_SIZE
              value: "4"
            - name: FANFOLD_RENDEZVOUS
              value: tcp://fanfold-0.fanfold:7411
            # Needed only where a NetworkPolicy must name the port.
            - name: FANFOLD_LISTEN_PORT
              value: "7411"
            - name: FANFOLD_SECRET
              valueFrom:
                secretKeyRef: { name: fanfold, key: secret }
