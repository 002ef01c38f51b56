{{- $storage := .Values.job.storage }}
{{- if and .Values.job.enabled (not $storage.url) (not $storage.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "guard.name" . }}-runs
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guard.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # it holds the checkpoints
spec:
  accessModes: [ReadWriteMany]
  {{- with $storage.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $storage.size | quote }}
{{- end }}
