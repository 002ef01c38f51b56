{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "guard.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict .Values.serviceMonitor.labels (include "guard.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "guard.coordinatorSelector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "guard.scrapeJob" . | quote }}}
        # The pod's name, unlike its address, survives a restart, and so the series do.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
{{- end }}
