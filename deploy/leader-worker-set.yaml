# Each group of a LeaderWorkerSet is one job, with a rank in each pod. The controller gives the rank, the
# world size and the leader's name. Set the image, and make the secret once:
#   openssl rand -hex 32 | kubectl create secret generic fanfold --from-file=secret=/dev/stdin
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: fanfold
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 4
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      spec:
        containers:
          - name: rank
            image: your-image
            ports:
              - containerPort: 7411
            env:
              # Needed only where a NetworkPolicy must name the port.
              - name: FANFOLD_LISTEN_PORT
                value: "7411"
              - name: FANFOLD_SECRET
                valueFrom:
                  secretKeyRef: { name: fanfold, key: secret }
