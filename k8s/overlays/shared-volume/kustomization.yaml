# Inputs and results on a volume that every pod mounts at /data. The job file is the base's.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

patches:
  - target: { kind: RayJob }
    patch: |
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/volumes/-
        value: { name: data, persistentVolumeClaim: { claimName: optworkers-data } }
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: { name: data, mountPath: /data }
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/volumes
        value: [{ name: data, persistentVolumeClaim: { claimName: optworkers-data } }]
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts
        value: [{ name: data, mountPath: /data }]
