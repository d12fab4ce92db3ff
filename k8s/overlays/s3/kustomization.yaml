# Inputs and results in S3. The Secret optworkers-s3 holds the AWS_* variables.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

configMapGenerator:
  - name: optworkers-job
    behavior: replace
    files:
      - job.toml

patches:
  - target: { kind: RayJob }
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: optworkers run /job/job.toml --out s3://my-bucket/runs/example
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/envFrom
        value: [{ secretRef: { name: optworkers-s3 } }]
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/envFrom
        value: [{ secretRef: { name: optworkers-s3 } }]
