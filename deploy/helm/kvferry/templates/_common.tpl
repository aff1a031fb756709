{{/* The prefix of every name. It is short, so that a pod's name fits a group's 63 characters. */}}
{{- define "kvferry.name" -}}
{{- if gt (len .Release.Name) 38 }}{{ fail "give the release a name of at most 38 characters" }}{{ end -}}
{{- .Release.Name -}}
{{- end }}

{{/* The labels that select one component's pods. Takes a list of the root and the component. */}}
{{- define "kvferry.selector" -}}
app.kubernetes.io/name: kvferry
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The name and the labels of one component's objects. Takes the same list. */}}
{{- define "kvferry.metadata" -}}
name: {{ include "kvferry.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "kvferry.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "kvferry.leaderAddress" -}}
{{ include "kvferry.name" . }}-leader.{{ .Release.Namespace }}.svc:7420
{{- end }}

{{/* What all of the chart's pods have in their spec. Takes a list of the root and the pod's values. */}}
{{- define "kvferry.pod" -}}
# The variables of a Service called kvferry would be read as settings.
enableServiceLinks: false
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
{{- with (last .).runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "kvferry.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (include "kvferry.text" .Values.image.tag) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kvferry.securityContext" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A value as text. Helm would print a large number with an exponent. */}}
{{- define "kvferry.text" -}}
{{ if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}

{{/* A dictionary of settings as KVFERRY_* variables. */}}
{{- define "kvferry.variables" -}}
{{- range $name, $value := . }}
- name: KVFERRY_{{ upper $name }}
  value: {{ include "kvferry.text" $value | quote }}
{{- end }}
{{- end }}

{{/* The settings with which anything reaches the leader, in JSON. */}}
{{- define "kvferry.access" -}}
{{- $access := dict "leader" (include "kvferry.leaderAddress" .) "token_file" "/etc/kvferry/token" }}
{{- if .Values.tls.leaderSecret }}{{ $_ := set $access "tls_ca" "/etc/kvferry/ca.crt" }}{{ end }}
{{- toJson $access }}
{{- end }}

{{/* The volume with the files that those settings name. */}}
{{- define "kvferry.accessVolume" -}}
- name: kvferry-access
  projected:
    sources:
      - secret:
          name: {{ .Values.token.existingSecret | default (printf "%s-token" (include "kvferry.name" .)) | quote }}
          items: [{key: token, path: token}]
      {{- with .Values.tls.leaderSecret }}
      - secret:
          name: {{ quote . }}
          items: [{key: ca.crt, path: ca.crt}]
      {{- end }}
{{- end }}

{{/* Whether a monitoring switch is on. Takes a list of the root, the switch and the kind it needs. */}}
{{- define "kvferry.monitors" -}}
{{- $switch := toString (index . 1) }}
{{- $isInstalled := (first .).Capabilities.APIVersions.Has (printf "monitoring.coreos.com/v1/%s" (last .)) }}
{{- if or (eq $switch "true") (and (eq $switch "auto") $isInstalled) }}true{{ end }}
{{- end }}
