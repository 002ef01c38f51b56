{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "guard.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guard.coordinatorLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "guard.coordinatorSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 7450}
      from:
        - podSelector: {}
        {{- with .Values.networkPolicy.extraClients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- /* With no scrapers the rule is left out, since an empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.scrapers }}
    - ports:
        - {protocol: TCP, port: 9450}
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
