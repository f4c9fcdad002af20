apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensord
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tensord
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensord
    spec:
      nodeSelector:
        kubernetes.io/os: linux
      automountServiceAccountToken: false
      # The Service would otherwise put variables such as TENSORD_PORT into the containers.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet makes a hostPath folder for root. This hands it to the daemon, and closes it to all but its group.
        - name: own-the-sockets
          image: tensord
          command: [sh, -c, "chown 10001:10001 /run/tensord && chmod 750 /run/tensord"]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          resources:
            limits: {cpu: 100m, memory: 32Mi}
          volumeMounts:
            - {name: sockets, mountPath: /run/tensord}
      containers:
        - name: daemon
          image: tensord
          args: [serve, --config, /etc/tensord/tensord.toml]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The daemon takes its number of threads and its memory budgets from these limits.
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "4", memory: 2Gi}
          startupProbe:
            exec: &answers
              command: [tensord, status]
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 60
          livenessProbe:
            exec: *answers
            periodSeconds: 30
            timeoutSeconds: 15
          volumeMounts:
            - {name: sockets, mountPath: /run/tensord}
            - {name: config, mountPath: /etc/tensord, readOnly: true}
            - {name: models, mountPath: /srv/models, readOnly: true}
            - {name: cache, mountPath: /var/cache/tensord}
            - {name: state, mountPath: /var/lib/tensord}
            - {name: scratch, mountPath: /tmp}
        - name: kserve
          image: tensord
          args: [bridge, kserve, --listen, "0.0.0.0:8000", --token-file, /etc/tensord-kserve/token]
          ports:
            - {name: kserve, containerPort: 8000}
          securityContext: *confined
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: "1", memory: 768Mi}
          startupProbe:
            httpGet: &lives {path: /v2/health/live, port: kserve}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: *lives
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: kserve}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: sockets, mountPath: /run/tensord, readOnly: true}
            - {name: token, mountPath: /etc/tensord-kserve, readOnly: true}
      volumes:
        - name: sockets
          hostPath: {path: /run/tensord, type: DirectoryOrCreate}
        - name: models
          hostPath: {path: /srv/models, type: DirectoryOrCreate}
        - name: config
          configMap: {name: tensord-config}
        - name: token
          secret: {secretName: tensord-kserve, defaultMode: 0440}
        - name: cache
          emptyDir: {sizeLimit: 2Gi}
        - name: state
          emptyDir: {}
        - name: scratch
          emptyDir: {}
