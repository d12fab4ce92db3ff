apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: optworkers
spec: {} # filled in by kustomization.yaml
