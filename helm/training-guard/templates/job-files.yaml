{{- if .Values.job.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "guard.name" . }}-job
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guard.labels" . | nindent 4 }}
data:
  {{- /* A RayJob's entrypoint passes through two shells, and no quoting survives both. A file does. */}}
  launch.sh: {{ include "guard.launchScript" . | toJson }}
  config.json: {{ toJson .Values.job.config | toJson }}
  {{- with .Values.job.source }}
  train.py: {{ toJson . }}
  {{- end }}
{{- end }}
