# The KServe v2 bridges of all the nodes whose daemons are ready.
apiVersion: v1
kind: Service
metadata:
  name: tensord
spec:
  selector:
    app.kubernetes.io/name: tensord
  ports:
    - name: kserve
      port: 8000
      targetPort: kserve
      appProtocol: http
