# Not headless: its address outlives the pod, so agents reconnect without waiting for DNS.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "guard.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guard.coordinatorLabels" . | nindent 4 }}
spec:
  selector: {{- include "guard.coordinatorSelector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7450, targetPort: grpc, appProtocol: {{ ternary "tls" "grpc" .Values.tls.enabled }}}
    - {name: metrics, port: 9450, targetPort: metrics, appProtocol: http}
