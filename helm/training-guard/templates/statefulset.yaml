apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "guard.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guard.coordinatorLabels" . | nindent 4 }}
spec:
  # A journal has one writer. Jobs train on while the pod is replaced.
  replicas: 1
  # Under OrderedReady, a pod that never became ready would block the upgrade that mends it.
  podManagementPolicy: Parallel
  serviceName: {{ include "guard.name" . }}
  selector:
    matchLabels: {{- include "guard.coordinatorSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "guard.coordinatorLabels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "guard.podBasics" (list . .Values) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: coordinator
          {{- include "guard.image" (list . .Values.image) | nindent 10 }}
          command: [guard]
          args:
            - serve
            - --dir=/var/lib/guard
            - --listen=0.0.0.0:7450
            - --metrics=0.0.0.0:9450
            {{- if .Values.tls.enabled }}
            - --tls-cert=/etc/guard/tls/tls.crt
            - --tls-key=/etc/guard/tls/tls.key
            {{- else }}
            - --allow-plaintext
            {{- end }}
          env:
            {{- include "guard.secretVariable" (list "GUARD_TOKEN" (include "guard.tokenSecret" .) "agent-token") | nindent 12 }}
            {{- include "guard.secretVariable" (list "GUARD_OPERATOR_TOKEN" (include "guard.tokenSecret" .) "operator-token") | nindent 12 }}
            {{- with .Values.webhook.existingSecret }}
            {{- include "guard.secretVariable" (list "GUARD_WEBHOOK" . "url") | nindent 12 }}
            {{- end }}
            # For `kubectl exec ... guard status`. A certificate of your own need not name 127.0.0.1.
            - name: GUARD_ADDRESS
              value: {{ if and .Values.tls.enabled .Values.tls.existingSecret }}{{ include "guard.host" . }}{{ else }}127.0.0.1{{ end }}:7450
            - name: GUARD_TLS_CA
              value: {{ ternary "/etc/guard/tls/ca.crt" "" .Values.tls.enabled | quote }}
          ports:
            - {name: grpc, containerPort: 7450}
            - {name: metrics, containerPort: 9450}
          # Over HTTP, because the kubelet's gRPC probe cannot do TLS.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "guard.restricted" . | nindent 12 }}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: journal, mountPath: /var/lib/guard}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/guard/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if not .Values.persistence.enabled }}
        - {name: journal, emptyDir: {}}
        {{- end }}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ include "guard.tlsSecret" . | quote }}
        {{- end }}
  {{- if .Values.persistence.enabled }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: journal
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size | quote }}
  {{- end }}
