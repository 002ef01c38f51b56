{{/* At most 43 characters, since KubeRay allows a RayJob 47. A hash keeps shortened names apart. */}}
{{- define "guard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-guard" .Release.Name) (contains "guard" .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) -}}
{{- $name = printf "guard-%s" $name -}}
{{- end -}}
{{- if gt (len $name) 43 -}}
{{- $name = printf "%s-%s" (trunc 36 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "guard.host" -}}
{{ include "guard.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "guard.runName" -}}
{{ .Values.job.name | default .Release.Name }}
{{- end -}}

{{/* Prometheus's `job` label. Each release has its own, so that its rules see only its coordinator. */}}
{{- define "guard.scrapeJob" -}}
{{ .Release.Namespace }}/{{ include "guard.name" . }}
{{- end -}}

{{- define "guard.tokenSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-tokens" (include "guard.name" .)) }}
{{- end -}}

{{- define "guard.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "guard.name" .)) }}
{{- end -}}

{{- define "guard.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "guard.coordinatorSelector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: coordinator
{{- end -}}

{{- define "guard.coordinatorLabels" -}}
{{ include "guard.labels" . }}
app.kubernetes.io/component: coordinator
{{- end -}}

{{/* Takes (list $ IMAGE_VALUES). */}}
{{- define "guard.image" -}}
{{- $image := index . 1 -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{/* What every pod's spec has. Takes (list $ VALUES_WITH_PLACEMENT). */}}
{{- define "guard.podBasics" -}}
{{- $root := first . -}}
enableServiceLinks: false
securityContext: {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key, $value := pick (index . 1) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{- toYaml $value | nindent 2 }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "guard.restricted" -}}
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
{{- end -}}

{{/* Takes (list VARIABLE SECRET KEY). */}}
{{- define "guard.secretVariable" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef:
      name: {{ index . 1 | quote }}
      key: {{ index . 2 }}
{{- end -}}
