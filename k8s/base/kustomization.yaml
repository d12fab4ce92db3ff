# The job and its cluster, with no storage. Apply an overlay, not this folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - rayjob.yaml

configMapGenerator:
  - name: optworkers-job
    files:
      - job.toml

configurations:
  - name-references.yaml

images:
  - name: optworkers
    newName: registry.example.com/optworkers # where you pushed the image of cluster/Dockerfile
    newTag: 0.3.0
