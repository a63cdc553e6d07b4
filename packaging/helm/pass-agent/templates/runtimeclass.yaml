apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ .Values.runtimeClass.name | quote }}
  labels: {{- include "pass-agent.labels" . | nindent 4 }}
handler: {{ .Values.runtimeClass.handler | quote }}
scheduling:
  nodeSelector: {{ toJson .Values.nodeSelector }}
