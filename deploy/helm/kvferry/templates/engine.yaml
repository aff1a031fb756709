{{- $engine := .Values.engine }}
{{- if $engine.image }}
{{- $hasSidecar := eq .Values.workers.placement "sidecar" }}
{{- $existing := lookup "apps/v1" "Deployment" .Release.Namespace (printf "%s-engine" (include "kvferry.name" .)) }}
{{- /* The workers' group may open their sockets, and must own a volume that is made for their disk. */}}
{{- $security := dict "supplementalGroups" (list 10001) }}
{{- if and $hasSidecar .Values.workers.diskVolume }}
  {{- $security = merge $security (dict "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch") }}
{{- end }}
{{- $connector := merge (dict "group" "$(KVFERRY_GROUP)") (include "kvferry.access" . | fromJson) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvferry.metadata" (list . "engine") | nindent 2 }}
spec:
  replicas: {{ dig "spec" "replicas" $engine.replicas $existing }}
  strategy: {{ toJson $engine.strategy }}
  selector:
    matchLabels:
      {{- include "kvferry.selector" (list . "engine") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvferry.selector" (list . "engine") | nindent 8 }}
    spec:
      {{- include "kvferry.pod" (list . $engine) | nindent 6 }}
      affinity: {{ toJson $engine.affinity }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "kvferry.gracePeriod" . }}
      securityContext: {{ toJson (mergeOverwrite $security $engine.podSecurityContext) }}
      {{- if $hasSidecar }}
      shareProcessNamespace: {{ .Values.workers.gpu }}
      # The sidecar has no readiness probe, so that an engine goes on serving without a leader.
      initContainers:
        - {{ include "kvferry.workerContainer" . | indent 10 | trim }}
          restartPolicy: Always
      {{- else }}
      hostIPC: {{ .Values.workers.gpu }}
      hostPID: {{ .Values.workers.gpu }}
      {{- end }}
      containers:
        - name: engine
          image: {{ quote $engine.image }}
          command: {{ toJson $engine.command }}
          args: {{ toJson $engine.args }}
          env:
            {{- include "kvferry.groupVariable" . | nindent 12 }}
            - name: CONNECTOR_SETTINGS
              value: {{ toJson $connector | trimPrefix "{" | trimSuffix "}" | quote }}
            {{- range $name, $value := $engine.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          envFrom: {{ toJson $engine.envFrom }}
          ports:
            - {name: http, containerPort: {{ $engine.port }}}
          resources: {{ toJson $engine.resources }}
          readinessProbe:
            httpGet: {path: {{ quote $engine.readinessPath }}, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
          securityContext: {{ toJson $engine.securityContext }}
          volumeMounts:
            - {name: kvferry-access, mountPath: /etc/kvferry, readOnly: true}
            - {name: kvferry-sockets, mountPath: /run/kvferry-sockets}
            {{- /* With hostIPC, the engine and the workers both have the node's /dev/shm. */}}
            {{- if or $hasSidecar (not .Values.workers.gpu) }}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- end }}
            {{- range $engine.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "kvferry.accessVolume" . | nindent 8 }}
        {{- include "kvferry.socketVolume" . | nindent 8 }}
        {{- if $hasSidecar }}
        {{- include "kvferry.workerVolumes" . | nindent 8 }}
        {{- end }}
        - name: shared-memory
          emptyDir:
            medium: Memory
            {{- with $engine.sharedMemorySize }}
            sizeLimit: {{ quote . }}
            {{- end }}
        {{- range $engine.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvferry.metadata" (list . "engine") | nindent 2 }}
spec:
  selector:
    {{- include "kvferry.selector" (list . "engine") | nindent 4 }}
  ports:
    - {name: http, port: {{ $engine.port }}, targetPort: http}
{{- end }}
