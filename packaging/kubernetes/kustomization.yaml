# kubectl apply --kustomize packaging/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tensord
resources:
  - namespace.yaml
  - daemonset.yaml
  - service.yaml
# The map's name follows its content, so a changed configuration restarts the daemons, one node at a time.
configMapGenerator:
  - name: tensord-config
    files: [tensord.toml]
images:
  - name: tensord
    newName: tensord  # Where you pushed the image of packaging/container/Containerfile.
    newTag: 0.1.0
