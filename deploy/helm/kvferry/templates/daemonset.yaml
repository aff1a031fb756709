{{- $workers := .Values.workers }}
{{- if eq $workers.placement "daemonset" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "kvferry.metadata" (list . "workers") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvferry.selector" (list . "workers") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvferry.selector" (list . "workers") | nindent 8 }}
    spec:
      {{- include "kvferry.pod" (list . $workers.daemonSet) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "kvferry.gracePeriod" . }}
      hostIPC: {{ $workers.gpu }}
      hostPID: {{ $workers.gpu }}
      {{- if $workers.daemonSet.changeOwner }}
      initContainers:
        - name: change-owner
          {{- include "kvferry.image" . | nindent 10 }}
          command: [chown, "10001:10001", /run/kvferry-sockets{{ if $workers.diskSize }}, /var/lib/kvferry{{ end }}]
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: kvferry-sockets, mountPath: /run/kvferry-sockets}
            {{- if $workers.diskSize }}
            - {name: kvferry-disk, mountPath: /var/lib/kvferry}
            {{- end }}
      {{- end }}
      containers:
        - {{ include "kvferry.workerContainer" . | indent 10 | trim }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics-0}
            periodSeconds: 2
            timeoutSeconds: 5
      volumes:
        {{- include "kvferry.accessVolume" . | nindent 8 }}
        {{- include "kvferry.socketVolume" . | nindent 8 }}
        {{- include "kvferry.workerVolumes" . | nindent 8 }}
{{- end }}
