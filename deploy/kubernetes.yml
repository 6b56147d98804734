# Needs NVIDIA's device plugin, the image in a registry of yours, and a key:
#   kubectl create secret generic crynux-launch --from-literal=api-key=KEY
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crynux-launch
spec:
  replicas: 1
  # The new pod needs the old one's cards and volume.
  strategy:
    type: Recreate
  # The first download of a model may take this long.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      app.kubernetes.io/name: crynux-launch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: crynux-launch
    spec:
      automountServiceAccountToken: false
      # The Service's variables would start with CRYNUX_LAUNCH_, as our options do.
      enableServiceLinks: false
      # Longer than the drain's 25 s and the end of the ranks.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: crynux-launch
          image: registry.example.com/crynux-launch:0.1.0
          env:
            - name: CRYNUX_LAUNCH_MODEL
              value: Qwen/Qwen3-8B
            - name: CRYNUX_LAUNCH_API_KEY
              valueFrom:
                secretKeyRef: { name: crynux-launch, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          # /health answers while models download and load, so no start-up probe is needed.
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
            limits:
              nvidia.com/gpu: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: models, mountPath: /data }
            - { name: shared-memory, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: crynux-launch }
        # NCCL's shared-memory transport outgrows a container's 64 MB.
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: crynux-launch
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: v1
kind: Service
metadata:
  name: crynux-launch
spec:
  selector:
    app.kubernetes.io/name: crynux-launch
  ports:
    - { name: http, port: 8000, targetPort: http }
