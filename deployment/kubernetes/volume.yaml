# The model, the voices and the adapters, shared by all pods.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: voxpool
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
