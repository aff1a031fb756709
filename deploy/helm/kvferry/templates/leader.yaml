{{- $leader := .Values.leader }}
{{- $name := printf "%s-leader" (include "kvferry.name" .) }}
{{- if and (not $leader.election) (gt (int $leader.replicas) 1) }}
  {{- fail "without leader.election, leader.replicas must be 1" }}
{{- end }}
{{- /* A rollout between the two modes would run an elected leader beside one that is not. */}}
{{- $existing := lookup "apps/v1" "Deployment" .Release.Namespace $name }}
{{- if ne $leader.election (dig "spec" "template" "spec" "automountServiceAccountToken" $leader.election $existing) }}
  {{- fail (printf "to change leader.election, first run: kubectl delete deployment %s --cascade=foreground" $name) }}
{{- end }}
{{- $settings := dict "listen" "0.0.0.0:7420" "metrics" "0.0.0.0:7421" }}
{{- /* These are for the commands that an operator runs in a leader's pod. */}}
{{- $settings = merge $settings (include "kvferry.access" . | fromJson) }}
{{- if $leader.election }}
  {{- $settings = merge $settings (dict "election" "kubernetes" "election_lease" $name) }}
{{- end }}
{{- if .Values.tls.leaderSecret }}
  {{- $settings = merge $settings (dict "tls_cert" "/etc/kvferry-tls/tls.crt" "tls_key" "/etc/kvferry-tls/tls.key") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvferry.metadata" (list . "leader") | nindent 2 }}
spec:
  replicas: {{ $leader.replicas }}
  {{- if $leader.election }}
  minReadySeconds: {{ $leader.minReadySeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  # A leader that was not elected must never run beside another.
  strategy:
    type: Recreate
  {{- end }}
  selector:
    matchLabels:
      {{- include "kvferry.selector" (list . "leader") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvferry.selector" (list . "leader") | nindent 8 }}
    spec:
      {{- include "kvferry.pod" (list . $leader) | nindent 6 }}
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: {{ $leader.election }}
      terminationGracePeriodSeconds: {{ add 10 ($leader.settings.drain_timeout | default 8 | int) }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "kvferry.selector" (list . "leader") | nindent 20 }}
      containers:
        - name: leader
          {{- include "kvferry.image" . | nindent 10 }}
          args: [leader]
          env:
            {{- include "kvferry.variables" (mergeOverwrite $settings $leader.settings) | trim | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: metrics, containerPort: 7421}
          resources: {{ toJson $leader.resources }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          {{- include "kvferry.securityContext" . | nindent 10 }}
          volumeMounts:
            - {name: kvferry-access, mountPath: /etc/kvferry, readOnly: true}
            - {name: kvferry-tmp, mountPath: /tmp}
            {{- if .Values.tls.leaderSecret }}
            - {name: kvferry-certificate, mountPath: /etc/kvferry-tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "kvferry.accessVolume" . | nindent 8 }}
        - name: kvferry-tmp
          emptyDir: {}
        {{- with .Values.tls.leaderSecret }}
        - name: kvferry-certificate
          secret: {secretName: {{ quote . }}}
        {{- end }}
---
# The name resolves to all the leaders. Only the elected one listens, and gRPC tries each in turn, so
# a failover waits neither for a probe nor for Kubernetes to notice that a node has died.
apiVersion: v1
kind: Service
metadata:
  {{- include "kvferry.metadata" (list . "leader") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvferry.selector" (list . "leader") | nindent 4 }}
  ports:
    - {name: grpc, port: 7420}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvferry.metadata" (list . "leader") | nindent 2 }}
