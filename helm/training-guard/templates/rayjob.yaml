{{- if .Values.job.enabled }}
{{- $job := .Values.job }}
{{- $workers := deepCopy $job.workers }}
{{- /* Kubernetes would leave a lost node's pods for 300 s. Of two tolerations for a taint, the first counts. */}}
{{- range list "not-ready" "unreachable" }}
{{- $toleration := dict "key" (print "node.kubernetes.io/" .) "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 60 }}
{{- $_ := set $workers "tolerations" (append ($workers.tolerations | default list) $toleration) }}
{{- end }}
{{- if and $workers.hostNetwork .Values.networkPolicy.enabled (not .Values.networkPolicy.extraClients) }}
{{- fail "With job.workers.hostNetwork the workers have their nodes' addresses, which the coordinator's NetworkPolicy shuts out. Add the nodes to networkPolicy.extraClients, as in [{ipBlock: {cidr: 10.0.0.0/16}}]." }}
{{- end }}
{{- $pods := add $workers.pods $workers.sparePods }}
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
  labels: {{- merge (include "guard.labels" . | fromYaml) ($job.labels | default dict) | toYaml | nindent 4 }}
  {{- with $job.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  entrypoint: sh /etc/guard/job/launch.sh
  {{- with $job.runtimeEnv }}
  runtimeEnvYAML: {{ toYaml . | toJson }}
  {{- end }}
  backoffLimit: {{ int $job.retries }}
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: {{ int $job.ttlSecondsAfterFinished }}
  # The submitter only follows the log, but when it has been lost this often, KubeRay ends the job.
  submitterConfig: {backoffLimit: 6}
  # KubeRay's own submitter has no securityContext, so Pod Security `restricted` would refuse it.
  submitterPodTemplate:
    metadata: {{- include "guard.jobPodMetadata" (list . $job.head) | nindent 6 }}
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
    # Ray's head does not start without a token. KubeRay makes one for all three kinds of pod, given a version.
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template: {{- include "guard.rayPod" (list . $job.head $job.head.resources false) | nindent 8 }}
    workerGroupSpecs:
      - groupName: workers
        replicas: {{ $pods }}
        minReplicas: {{ $pods }}
        maxReplicas: {{ $pods }}
        rayStartParams:
          num-gpus: {{ quote $gpus }}
          {{- if not $gpus }}
          # A CPU rank takes one of these, so the ranks spread evenly over the pods.
          num-cpus: {{ int $workers.ranksPerPod | quote }}
          {{- end }}
        template: {{- include "guard.rayPod" (list . $workers $resources true) | nindent 10 }}
{{- end }}
