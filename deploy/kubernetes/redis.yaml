# One Redis that syncs every write. Leave this file out if LIVELOOP_REDIS_URL names another.
apiVersion: v1
kind: Service
metadata:
  name: liveloop-redis
spec:
  selector: {app: liveloop-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: liveloop-redis
spec:
  serviceName: liveloop-redis
  replicas: 1
  selector:
    matchLabels: {app: liveloop-redis}
  template:
    metadata:
      labels: {app: liveloop-redis}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, runAsGroup: 999, fsGroup: 999}
      containers:
        - name: redis
          image: valkey/valkey:9.1
          command: [valkey-server]
          args:
            [
              --bind, 0.0.0.0,
              --port, "6379",
              --requirepass, $(REDISCLI_AUTH),
              --dir, /data,
              --appendonly, "yes",
              --appendfsync, always,
              --save, "",
              --maxmemory, 6gb,
              --maxmemory-policy, noeviction,
            ]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: liveloop-redis, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [valkey-cli, -e, -h, 127.0.0.1, -p, "6379", ping]
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 500m, memory: 12Gi} # twice maxmemory, for the rewriting of its log
          securityContext: {allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 32Gi} # its log doubles before it is rewritten beside itself
