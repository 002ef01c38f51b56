{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "guard.name" . }}-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict .Values.dashboards.labels (include "guard.labels" . | fromYaml) | toYaml | nindent 4 }}
  {{- with .Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* The sidecar puts every ConfigMap's files in one folder, so the names must be ours alone. */}}
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  training-guard-{{ base $path }}: | {{- $.Files.Get $path | trim | nindent 4 }}
  {{- end }}
{{- end }}
