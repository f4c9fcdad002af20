# An example of a pod that uses its node's daemon. It is no part of the kustomization.
apiVersion: v1
kind: Pod
metadata:
  name: tensord-client
spec:
  restartPolicy: OnFailure
  securityContext:
    runAsUser: 65534
    runAsGroup: 65534
    supplementalGroups: [10001]  # The daemon's group.
  containers:
    - name: client
      image: tensord  # Your own, or for this demo the one that kustomization.yaml names.
      args: [demo, --runtime-dir, /run/tensord]
      volumeMounts:
        - {name: sockets, mountPath: /run/tensord, readOnly: true}
  volumes:
    - name: sockets
      hostPath: {path: /run/tensord, type: Directory}
