# Trains on 4 pods of 8 GPUs. It has not run on a real cluster. See docs/clusters.md.
# It needs an image with mtnlg installed, and a ReadWriteMany claim that holds the recipe and the data.
apiVersion: v1
kind: Service
metadata:
  name: mtnlg
spec:
  clusterIP: None # Gives each pod a name, such as mtnlg-0.mtnlg.
  publishNotReadyAddresses: true
  selector:
    job-name: mtnlg
---
apiVersion: batch/v1
kind: Job
metadata:
  name: mtnlg
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 20
  podReplacementPolicy: Failed # A new pod starts only once the old one has saved and exited.
  podFailurePolicy:
    rules:
      - action: Ignore # Preemption does not count against backoffLimit.
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: mtnlg
      restartPolicy: Never
      terminationGracePeriodSeconds: 900
      containers:
        - name: train
          image: YOUR_IMAGE
          workingDir: /shared
          env:
            - name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE # Without it, a pod that starts later cannot join.
              value: "1"
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT # Time to save. torch 2.11 ignores it, and allows 30 s.
              value: "840"
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          command:
            - torchrun
            - --nnodes=2:4 # Continues with one replica of tp x pp = 16 ranks while pods are missing.
            - --nproc-per-node=gpu
            - --max-restarts=10
            - --rdzv-backend=c10d
            - --rdzv-endpoint=mtnlg-0.mtnlg:29400
            - --rdzv-id=mtnlg
            - --local-addr=$(POD_IP)
            - -m
            - mtnlg_train
          args: [recipe.yaml, --tp=8, --pp=2, --out=runs/first, data_cache=cache]
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: YOUR_CLAIM
        - name: shm # NCCL needs more than a container's default.
          emptyDir:
            medium: Memory
