{{- define "pass-agent.labels" -}}
app.kubernetes.io/name: pass-agent
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A string or a list of strings in JSON is the same in TOML. */}}
{{- define "pass-agent.config" -}}
{{- if .Values.clusterDns }}
resolv_conf = "/etc/pass-agent/resolv.conf"
{{- end }}
{{ .Values.config }}

[namespaces]
{{- range $namespace, $names := .Values.namespaces }}
{{- range ternary (list $names) $names (kindIs "string" $names) }}
{{- if not (hasKey $.Values.mandates .) }}
{{- fail (printf "namespaces.%s lists %q, which is not among the mandates" $namespace .) }}
{{- end }}
{{- end }}
{{ toJson $namespace }} = {{ toJson $names }}
{{- end }}
{{- with .Values.fleet.endpoints }}

[fleet]
endpoints = {{ toJson . }}
ca = "fleet/ca.crt"
cert = "fleet/tls.crt"
key = "fleet/tls.key"
{{- end }}
{{ end }}
