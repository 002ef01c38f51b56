{{- if .Values.job.enabled }}
{{- $job := .Values.job }}
{{- $workers := $job.workers }}
{{- $gpus := mul $workers.ranksPerPod $workers.gpusPerRank }}
{{- $resources := deepCopy $workers.resources }}
{{- if $gpus }}
{{- $request := dict $workers.gpuResource $gpus }}
{{- $resources = mergeOverwrite $resources (dict "requests" $request "limits" (deepCopy $request)) }}
{{- end }}
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: {{ include "guard.name" . }}-job
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guard.labels" . | nindent 4 }}
spec:
  entrypoint: sh /etc/guard/job/launch.sh
  {{- with $job.runtimeEnv }}
  runtimeEnvYAML: {{ toYaml . | toJson }}
  {{- end }}
  backoffLimit: {{ int $job.retries }}
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: {{ int $job.ttlSecondsAfterFinished }}
  # KubeRay's own submitter has no securityContext, so Pod Security `restricted` would refuse it.
  submitterPodTemplate:
    metadata:
      labels: {{- include "guard.jobLabels" . | nindent 8 }}
    spec:
      {{- include "guard.podBasics" (list . $job.head) | nindent 6 }}
      automountServiceAccountToken: false
      restartPolicy: Never
      containers:
        - name: submitter
          {{- include "guard.image" (list . $job.image) | nindent 10 }}
          securityContext: {{- include "guard.restricted" . | nindent 12 }}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template: {{- include "guard.rayPod" (list . $job.head $job.head.resources) | nindent 8 }}
    workerGroupSpecs:
      - groupName: workers
        replicas: {{ int $workers.pods }}
        minReplicas: {{ int $workers.pods }}
        maxReplicas: {{ int $workers.pods }}
        rayStartParams:
          num-gpus: {{ quote $gpus }}
          {{- if not $gpus }}
          # A CPU rank takes one of these, so the ranks spread evenly over the pods.
          num-cpus: {{ int $workers.ranksPerPod | quote }}
          {{- end }}
        template: {{- include "guard.rayPod" (list . $workers $resources) | nindent 10 }}
{{- end }}
