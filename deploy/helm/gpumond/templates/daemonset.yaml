apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpumond.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpumond.labels" . | nindent 6 }}
  updateStrategy:
    # A node whose driver is down is not ready, and must not hold up the others.
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: {{- include "gpumond.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ toJson .Values.settings | sha256sum | quote }}
    spec:
      serviceAccountName: {{ include "gpumond.name" . }}
      hostPID: true
      enableServiceLinks: false  # their variables would start with GPUMOND_, as settings do
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range .Values.gpuNodeLabels }}
              - matchExpressions:
                  - {key: {{ quote . }}, operator: In, values: ["true"]}
                  # The GPU Operator cannot unload a driver that the pod holds open.
                  - key: nvidia.com/gpu.deploy.device-plugin
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
              {{- else }}
              {{- fail "gpuNodeLabels needs at least one label" }}
              {{- end }}
      containers:
        - name: gpumond
          image: {{ required "give --set image=NAME:TAG, built from deploy/container/Dockerfile" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          # Variables and not flags, so that commands under `kubectl exec` get them too.
          env:
            - {name: GPUMOND_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: GPUMOND_CONFIG, value: /etc/gpumond/config.toml}
            - {name: GPUMOND_WEB_CONFIG_FILE, value: /etc/gpumond/web.yml}
            - {name: GPUMOND_WEB_OPEN_PROBES, value: "true"}
            - {name: GPUMOND_SLURM_CGROUPFS, value: /host/cgroup}
            {{- with .Values.onFault }}
            - {name: GPUMOND_KUBERNETES_ON_FAULT, value: {{ join "," . | quote }}}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9466}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            capabilities: {drop: [ALL], add: {{ toJson .Values.capabilities }}}
            # The API server refuses to forbid it together with SYS_ADMIN.
            allowPrivilegeEscalation: {{ has "SYS_ADMIN" .Values.capabilities }}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/gpumond, readOnly: true}
            - {name: kubelet, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: state, mountPath: /run/gpumond}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: {{ include "gpumond.name" . }}}
              - secret:
                  name: {{ include "gpumond.secret" . | quote }}
                  items: [{key: web.yml, path: web.yml}]
        # The folder, because each new kubelet makes the socket anew.
        - name: kubelet
          hostPath: {path: {{ print .Values.kubeletDir "/pod-resources" | quote }}, type: Directory}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: state
          hostPath:
            path: /run/gpumond-pods/{{ .Release.Namespace }}/{{ .Release.Name }}
            type: DirectoryOrCreate
