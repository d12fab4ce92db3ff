# A cluster that stays up for `optworkers submit`. It is the RayJob's cluster without the job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../s3 # or ../shared-volume
  - raycluster.yaml

replacements:
  - source: { kind: RayJob, fieldPath: spec.rayClusterSpec }
    targets:
      - select: { kind: RayCluster }
        fieldPaths: [spec]

patches:
  - target: { kind: RayJob }
    patch: |
      - op: add # leaves the RayJob out of the output
        path: /metadata/annotations/config.kubernetes.io~1local-config
        value: "true"
      - op: remove # the job file
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/volumes/0
      - op: remove
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/volumeMounts/0
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: ConfigMap
      metadata: { name: optworkers-job }
