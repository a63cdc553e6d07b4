apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pass-agent.labels" . | nindent 4 }}
data:
  config.toml: {{ include "pass-agent.config" . | toJson }}
  {{- range $name, $text := .Values.files }}
  {{ quote $name }}: {{ toJson $text }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-mandates
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pass-agent.labels" . | nindent 4 }}
data:
  {{- range $name, $mandate := .Values.mandates }}
  "{{ $name }}.toml": {{ ternary $mandate (toPrettyJson $mandate) (kindIs "string" $mandate) | toJson }}
  {{- end }}
