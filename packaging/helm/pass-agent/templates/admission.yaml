{{- if .Values.admissionPolicy }}
{{- $class := .Values.runtimeClass.name }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "pass-agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        # An update of the status can change annotations too.
        resources: [pods, pods/status]
  validations:
    - expression: >-
        oldObject != null
        || !object.metadata.?annotations[?'pass-agent.mandate'].hasValue()
        || object.spec.?runtimeClassName.orValue('') == '{{ $class }}'
      message: "a pod that names a mandate needs runtimeClassName: {{ $class }}, or nothing confines it"
    # A container takes the annotation as it is each time that it starts.
    - expression: >-
        oldObject == null
        || object.metadata.?annotations[?'pass-agent.mandate'].orValue('')
        == oldObject.metadata.?annotations[?'pass-agent.mandate'].orValue('')
      message: a pod's mandate cannot change; make a new pod
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "pass-agent.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Name | quote }}
  validationActions: [Deny]
{{- end }}
