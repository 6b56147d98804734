# One server on the cards of several pods. Needs LeaderWorkerSet 0.8 or later, NVIDIA's device
# plugin, the image in a registry of yours, a key, and the secret that the pods share:
#   kubectl create secret generic crynux-launch-group \
#       --from-literal=api-key=KEY --from-literal=secret="$(openssl rand -hex 32)"
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: crynux-launch-group
spec:
  replicas: 1
  # The leader is not ready until the others have joined it, so they must not wait for that.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    # The leader included.
    size: 2
    # A pod that returns joins the others, which keep their weights.
    restartPolicy: None
    # Each pod downloads the model for itself.
    volumeClaimTemplates:
      - metadata:
          name: models
        spec:
          accessModes: [ReadWriteOnce]
          resources:
            requests:
              storage: 100Gi
    leaderTemplate:
      spec:
        automountServiceAccountToken: false
        # A Service's variables would start with CRYNUX_LAUNCH_, as our options do.
        enableServiceLinks: false
        # Longer than the drain's 25 s and the end of the ranks.
        terminationGracePeriodSeconds: 35
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile:
            type: RuntimeDefault
        containers:
          - name: crynux-launch
            image: &image registry.example.com/crynux-launch:0.1.0
            # The controller adds the LWS_ variables that tell each pod its place.
            env: &env
              - name: CRYNUX_LAUNCH_MODEL
                value: Qwen/Qwen3-32B
              - name: CRYNUX_LAUNCH_API_KEY
                valueFrom:
                  secretKeyRef: { name: crynux-launch-group, key: api-key }
              - name: CRYNUX_LAUNCH_SECRET
                valueFrom:
                  secretKeyRef: { name: crynux-launch-group, key: secret }
            ports:
              - { name: http, containerPort: 8000 }
              - { name: rendezvous, containerPort: 29600 }
            # Nothing answers until every pod has come. This outlasts --rendezvous-timeout's 600 s,
            # so that the launcher itself says which one is missing.
            startupProbe:
              httpGet: { path: /health, port: http }
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 66
            livenessProbe:
              httpGet: { path: /health, port: http }
              timeoutSeconds: 5
              failureThreshold: 6
            readinessProbe:
              httpGet: { path: /ready, port: http }
              periodSeconds: 5
              timeoutSeconds: 5
            resources: &resources
              requests:
                cpu: "2"
                memory: 8Gi
              limits:
                nvidia.com/gpu: 2
            securityContext: &container-security
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities:
                drop: [ALL]
            volumeMounts: &mounts
              - { name: models, mountPath: /data }
              - { name: shared-memory, mountPath: /dev/shm }
              - { name: tmp, mountPath: /tmp }
        volumes: &volumes
          # NCCL's shared-memory transport outgrows a container's 64 MB.
          - name: shared-memory
            emptyDir: { medium: Memory, sizeLimit: 1Gi }
          - name: tmp
            emptyDir: {}
    # The same, less the ports and probes: only the leader listens. These launchers end when the
    # leader does, and the kubelet starts them again to wait for the next.
    workerTemplate:
      spec:
        automountServiceAccountToken: false
        enableServiceLinks: false
        terminationGracePeriodSeconds: 35
        securityContext: *pod-security
        containers:
          - name: crynux-launch
            image: *image
            env: *env
            resources: *resources
            securityContext: *container-security
            volumeMounts: *mounts
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  # The controller takes the set's own name, for the headless Service by which the pods meet.
  name: crynux-launch-api
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: crynux-launch-group
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - { name: http, port: 8000, targetPort: http }
