# kustomize adds a hash of the job file to the ConfigMap's name. This tells it where a RayJob
# refers to that name.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: RayJob
        path: spec/rayClusterSpec/headGroupSpec/template/spec/volumes/configMap/name
