# Apply this once, by itself. It is no part of the overlay, so that deleting a job keeps its results.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: optworkers-data
spec:
  accessModes: [ReadWriteMany] # add a storageClassName if the default class lacks this mode
  resources:
    requests:
      storage: 100Gi
