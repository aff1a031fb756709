{{/* The workers' container and volumes, which are the same in both placements but for the group. */}}

{{/* A size such as 4Gi as a number of MiB. */}}
{{- define "kvferry.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" .) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "[MGT]i$" .)) }}
{{- end }}

{{/* The variable with the group's name, which is the pod's for sidecars and otherwise the node's. */}}
{{- define "kvferry.groupVariable" -}}
- name: KVFERRY_GROUP
  valueFrom:
    fieldRef:
      fieldPath: {{ eq .Values.workers.placement "sidecar" | ternary "metadata.name" "spec.nodeName" }}
{{- end }}

{{/* A folder of this release on the node. Takes a list of the root and the folder's parent. */}}
{{- define "kvferry.hostPath" -}}
hostPath:
  path: {{ printf "%s/%s.%s" (last .) (first .).Release.Namespace (first .).Release.Name | quote }}
  type: DirectoryOrCreate
{{- end }}

{{- define "kvferry.socketVolume" -}}
- name: kvferry-sockets
  {{- if eq .Values.workers.placement "sidecar" }}
  emptyDir: {}
  {{- else }}
  {{- include "kvferry.hostPath" (list . .Values.workers.daemonSet.socketPath) | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "kvferry.workerVolumes" -}}
{{- $workers := .Values.workers -}}
- name: kvferry-tmp
  emptyDir: {}
{{- if $workers.diskSize }}
- name: kvferry-disk
  {{- if eq $workers.placement "sidecar" }}
  {{- toYaml ($workers.diskVolume | default (dict "emptyDir" dict)) | nindent 2 }}
  {{- else }}
  {{- include "kvferry.hostPath" (list . $workers.daemonSet.diskPath) | nindent 2 }}
  {{- end }}
{{- end }}
{{- with .Values.tls.workerSecret }}
- name: kvferry-certificate
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- end }}

{{- define "kvferry.workerContainer" -}}
{{- $workers := .Values.workers }}
{{- $settings := dict "ranks" $workers.ranks "host_size" $workers.hostSize "socket_dir" "/run/kvferry-sockets"
  "socket_mode" "660" "worker_metrics" "0.0.0.0:7500" "peer_listen" "0.0.0.0:7700" }}
{{- $settings = merge $settings (include "kvferry.access" . | fromJson) }}
{{- /* Beside its pool, a rank needs memory for itself, for staging buffers and for CUDA. */}}
{{- $perRank := add (include "kvferry.mebibytes" $workers.hostSize) ($workers.gpu | ternary 1024 384) }}
{{- $requests := dict "memory" (printf "%dMi" (add 192 (mul $workers.ranks $perRank))) }}
{{- if $workers.diskSize }}
  {{- $settings = merge $settings (dict "disk_size" $workers.diskSize "disk_dir" "/var/lib/kvferry") }}
  {{- if and (eq $workers.placement "sidecar") (not $workers.diskVolume) }}
    {{- $disk := mul $workers.ranks (include "kvferry.mebibytes" $workers.diskSize) }}
    {{- $_ := set $requests "ephemeral-storage" (printf "%dMi" (add 64 $disk)) }}
  {{- end }}
{{- end }}
{{- if .Values.tls.workerSecret }}
  {{- if not .Values.tls.leaderSecret }}{{ fail "tls.workerSecret needs tls.leaderSecret too" }}{{ end }}
  {{- $settings = merge $settings (dict "tls_cert" "/etc/kvferry-tls/tls.crt" "tls_key" "/etc/kvferry-tls/tls.key") }}
{{- end -}}
name: workers
{{ include "kvferry.image" . }}
args: [up]
env:
  {{- include "kvferry.groupVariable" . | nindent 2 }}
  {{- include "kvferry.variables" (mergeOverwrite $settings $workers.settings) | trim | nindent 2 }}
  {{- if $workers.gpu }}
  # A GPU can be allocated to only one container, which is the engine's.
  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
  - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
  {{- end }}
envFrom: {{ toJson $workers.envFrom }}
ports:
  {{- range until (int $workers.ranks) }}
  - {name: metrics-{{ . }}, containerPort: {{ add 7500 . }}}
  - {name: data-{{ . }}, containerPort: {{ add 7700 . }}}
  {{- end }}
resources: {{ toJson (mergeOverwrite (dict "requests" $requests) $workers.resources) }}
# Allocating a large pool takes minutes. These two probes pass even if there is no leader.
startupProbe:
  httpGet: {path: /healthz, port: metrics-{{ sub $workers.ranks 1 }}}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 1200
livenessProbe:
  httpGet: {path: /healthz, port: metrics-0}
  timeoutSeconds: 5
{{- if $workers.drainSeconds }}
# A sidecar may have to wait for the pod that replaces its own.
lifecycle:
  preStop:
    exec:
      command: [kvferry, group, drain, {{ if eq $workers.placement "sidecar" }}--wait, {{ end }}--time-limit={{ $workers.drainSeconds }}]
{{- end }}
{{ include "kvferry.securityContext" . }}
volumeMounts:
  - {name: kvferry-access, mountPath: /etc/kvferry, readOnly: true}
  - {name: kvferry-sockets, mountPath: /run/kvferry-sockets}
  - {name: kvferry-tmp, mountPath: /tmp}
  {{- if eq $workers.placement "sidecar" }}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- end }}
  {{- if $workers.diskSize }}
  - {name: kvferry-disk, mountPath: /var/lib/kvferry}
  {{- end }}
  {{- if .Values.tls.workerSecret }}
  - {name: kvferry-certificate, mountPath: /etc/kvferry-tls, readOnly: true}
  {{- end }}
{{- end }}

{{/* The time for the drain, and then for the engine and the workers to shut down. */}}
{{- define "kvferry.gracePeriod" -}}
{{ add .Values.workers.drainSeconds 30 (.Values.workers.settings.drain_timeout | default 8 | int) }}
{{- end }}
