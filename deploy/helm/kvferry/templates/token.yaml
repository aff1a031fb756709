{{- if not .Values.token.existingSecret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (printf "%s-token" (include "kvferry.name" .)) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvferry.metadata" (list . "token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $existing }}
{{- end }}
