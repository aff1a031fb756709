{{- if .Values.leader.election }}
{{- $name := printf "%s-leader" (include "kvferry.name" .) }}
# The chart makes the Lease, because the right to create one cannot be limited to one name.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "kvferry.metadata" (list . "leader") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kvferry.metadata" (list . "leader") | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ $name }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kvferry.metadata" (list . "leader") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvferry.metadata" (list . "leader") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "kvferry.selector" (list . "leader") | nindent 6 }}
{{- end }}
