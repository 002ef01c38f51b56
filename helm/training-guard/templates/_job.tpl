{{/* One word for a POSIX shell. Helm reads numbers as floats, and toString would write 1000000 as 1e+06. */}}
{{- define "guard.shellWord" -}}
'{{ ternary . (toJson .) (kindIs "string" .) | replace "'" "'\\''" }}'
{{- end -}}

{{- define "guard.launchScript" -}}
{{- $job := .Values.job -}}
exec guard run --ray-address auto \
  --workers {{ mul $job.workers.pods $job.workers.ranksPerPod }} \
  --gpus-per-worker {{ int $job.workers.gpusPerRank }} \
  --name {{ include "guard.shellWord" (include "guard.runName" .) }} \
  --dir {{ include "guard.shellWord" ($job.storage.url | default "/mnt/guard/runs") }} \
  --config /etc/guard/job/config.json \
  -- {{ include "guard.shellWord" (ternary "/etc/guard/job/train.py" $job.script (ne $job.source "")) }}
{{- range $job.args }} {{ include "guard.shellWord" . }}{{ end }}
{{ end -}}

{{/* The metadata of one of the job's pods. Takes (list $ GROUP_VALUES). */}}
{{- define "guard.jobPodMetadata" -}}
{{- $root := first . -}}
{{- $group := index . 1 -}}
{{- $labels := dict "app.kubernetes.io/instance" $root.Release.Name "app.kubernetes.io/part-of" $root.Chart.Name "app.kubernetes.io/component" "job" -}}
labels: {{- merge $labels ($group.podLabels | default dict) | toYaml | nindent 2 }}
{{- with $group.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* A deleted pod must outlive the launcher's wait for the save. */}}
{{- define "guard.graceSeconds" -}}
{{- $seconds := int .Values.job.workers.terminationGracePeriodSeconds -}}
{{- with .Values.job.config.preemption_grace -}}
{{- $seconds = max $seconds (addf . 10 | ceil | int) -}}
{{- end -}}
{{- $seconds -}}
{{- end -}}

{{/* The head's or a worker's pod template. Takes (list $ GROUP_VALUES RESOURCES IS_WORKER). */}}
{{- define "guard.rayPod" -}}
{{- $root := first . -}}
{{- $group := index . 1 -}}
{{- $isWorker := index . 3 -}}
{{- $job := $root.Values.job -}}
metadata: {{- include "guard.jobPodMetadata" (list $root $group) | nindent 2 }}
spec:
  {{- include "guard.podBasics" (list $root $group) | nindent 2 }}
  {{- with $job.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- else }}
  automountServiceAccountToken: false
  {{- end }}
  {{- if $group.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet  # or the pod could not look up the head or the coordinator
  {{- end }}
  {{- if $isWorker }}
  # KubeRay then replaces a pod that has ended. A restarted container would get the same GPUs.
  restartPolicy: Never
  {{- end }}
  terminationGracePeriodSeconds: {{ include "guard.graceSeconds" $root }}
  containers:
    - name: ray
      {{- include "guard.image" (list $root $job.image) | nindent 6 }}
      securityContext: {{- mergeOverwrite (include "guard.restricted" . | fromYaml) ($job.securityContext | default dict) | toYaml | nindent 8 }}
      lifecycle:
        preStop:
          exec:
            command: [python, -P, -m, guard.launch.pre_stop]
      resources: {{- toYaml (index . 2) | nindent 8 }}
      env:
        - name: GUARD_ADDRESS
          value: {{ include "guard.host" $root }}:7450
        {{- include "guard.secretVariable" (list "GUARD_TOKEN" (include "guard.tokenSecret" $root) "agent-token") | nindent 8 }}
        {{- if $root.Values.tls.enabled }}
        {{- include "guard.secretVariable" (list "GUARD_TLS_CA" (include "guard.tlsSecret" $root) "ca.crt") | nindent 8 }}
        {{- else }}
        - name: GUARD_ALLOW_PLAINTEXT
          value: "1"
        {{- end }}
        - name: RAY_USAGE_STATS_ENABLED
          value: "0"
        # Left alone, Ray kills the ranks of a deleted pod after 30 s, saved or not.
        # It drains until the node is idle, which the head may never be. There the hook has waited already.
        - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
          value: {{ ternary (include "guard.graceSeconds" $root) "30" $isWorker | quote }}
        {{- if $isWorker }}
        # Lets the launcher end this pod when one of its GPUs has failed a test.
        - name: GUARD_POD_IS_REPLACEABLE
          value: "1"
        {{- end }}
        {{- with $job.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $job.envFrom }}
      envFrom: {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - {name: guard-job, mountPath: /etc/guard/job, readOnly: true}
        {{- if not $job.storage.url }}
        - {name: guard-runs, mountPath: /mnt/guard/runs}
        {{- end }}
        {{- with $job.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: guard-job
      configMap:
        name: {{ include "guard.name" $root }}-job
    {{- if not $job.storage.url }}
    - name: guard-runs
      persistentVolumeClaim:
        claimName: {{ $job.storage.existingClaim | default (printf "%s-runs" (include "guard.name" $root)) | quote }}
    {{- end }}
    {{- with $job.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}
