{{- if .Values.prometheusRule.enabled }}
{{- $rules := .Files.Get "files/alerts.yaml" | replace "job=\"training-guard\"" (printf "job=%q" (include "guard.scrapeJob" .)) | fromYaml }}
{{- range $rules.groups }}
{{- range .rules }}
{{- $_ := set .annotations "runbook_url" (replace "docs/runbook.md" $.Values.prometheusRule.runbookUrl .annotations.runbook_url) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "guard.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict .Values.prometheusRule.labels (include "guard.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
