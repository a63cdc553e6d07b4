apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pass-agent.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "pass-agent.labels" . | nindent 6 }}
  # A node has one daemon, so the old pod must end first. The kernel enforces meanwhile.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels: {{- include "pass-agent.labels" . | nindent 8 }}
      annotations:
        # The files reach a node as its pod starts.
        checksum/files: {{ include (print .Template.BasePath "/configmaps.yaml") . | sha256sum | quote }}
    spec:
      hostPID: true
      hostNetwork: true
      dnsPolicy: {{ ternary "ClusterFirstWithHostNet" "Default" .Values.clusterDns }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: daemon
          image: "{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: {{ prepend .Values.daemonFlags .Values.binDirectory | toJson }}
          securityContext:
            privileged: true
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          readinessProbe:
            exec:
              command: [nsenter, -t, "1", -m, --, "{{ .Values.binDirectory }}/pass-agent", health]
            periodSeconds: {{ .Values.probePeriodSeconds }}
            timeoutSeconds: {{ .Values.probePeriodSeconds }}
          volumeMounts:
            - {name: bin, mountPath: /node/bin}
            - {name: etc, mountPath: /node/etc}
            - {name: config, mountPath: /chart/config}
            - {name: mandates, mountPath: /chart/mandates}
            {{- if .Values.fleet.endpoints }}
            - {name: fleet, mountPath: /chart/fleet}
            {{- end }}
            {{- if .Values.secretsFrom }}
            - {name: secrets, mountPath: /chart/secrets}
            {{- end }}
      volumes:
        - name: bin
          hostPath: {path: {{ quote .Values.binDirectory }}, type: DirectoryOrCreate}
        - name: etc
          hostPath: {path: /etc/pass-agent, type: DirectoryOrCreate}
        - name: config
          configMap: {name: {{ .Release.Name }}-config}
        - name: mandates
          configMap: {name: {{ .Release.Name }}-mandates}
        {{- if .Values.fleet.endpoints }}
        - name: fleet
          secret:
            secretName: {{ required "a fleet needs fleet.tlsSecret" .Values.fleet.tlsSecret | quote }}
            defaultMode: 0400
        {{- end }}
        {{- with .Values.secretsFrom }}
        - name: secrets
          secret:
            secretName: {{ quote . }}
            defaultMode: 0400
        {{- end }}
