{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $name := include "guard.tlsSecret" . }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
{{- $service := include "guard.name" . }}
{{- $hosts := list (include "guard.host" .) (printf "%s.%s" $service .Release.Namespace) $service "localhost" }}
{{- $ca := genCA (printf "%s-ca" $service) 3650 }}
{{- $cert := genSignedCert $service (list "127.0.0.1") $hosts 3650 $ca }}
{{- $data = dict "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) "ca.crt" (b64enc $ca.Cert) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guard.labels" . | nindent 4 }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
