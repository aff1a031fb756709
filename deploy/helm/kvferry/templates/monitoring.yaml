{{- $monitoring := .Values.monitoring }}
{{- $hasSidecars := eq .Values.workers.placement "sidecar" }}
{{- if include "kvferry.monitors" (list . $monitoring.podMonitor "PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kvferry.metadata" (list . "metrics") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvferry
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  # The alerts and the dashboard expect these labels.
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {targetLabel: job, replacement: kvferry-leader}
    {{- range until (int .Values.workers.ranks) }}
    - port: metrics-{{ . }}
      relabelings:
        - {targetLabel: job, replacement: kvferry-worker}
        - {targetLabel: rank, replacement: "{{ . }}"}
        - targetLabel: group
          sourceLabels: [__meta_kubernetes_pod_{{ $hasSidecars | ternary "name" "node_name" }}]
    {{- end }}
{{- end }}
{{- if include "kvferry.monitors" (list . $monitoring.alerts "PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvferry.metadata" (list . "alerts") | nindent 2 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvferry.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  kvferry.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
