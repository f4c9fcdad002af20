apiVersion: v1
kind: Namespace
metadata:
  name: tensord
  labels:
    # Only this level admits a hostPath volume, which is how the node's other pods reach the socket.
    pod-security.kubernetes.io/enforce: privileged
