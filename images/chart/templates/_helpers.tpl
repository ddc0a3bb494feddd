{{/* The labels of the agent's objects. */}}
{{- define "mountwarden.labels" -}}
app.kubernetes.io/name: mountwarden
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* Whether the agent runs `serve`, as opposed to being disabled or uninstalling. */}}
{{- define "mountwarden.serves" -}}
{{- if and .Values.agent.enabled (not .Values.uninstall.enabled) }}true{{ end }}
{{- end }}

{{- define "mountwarden.image" -}}
image: {{ printf "%s:%s" .Values.agent.image.repository (.Values.agent.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.agent.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The container settings that `serve` and `uninstall` both need. */}}
{{- define "mountwarden.onHost" -}}
{{ include "mountwarden.image" . }}
securityContext:
  privileged: true
  runAsUser: 0
  readOnlyRootFilesystem: true
env:
  - name: MOUNTWARDEN_ENTER_HOST
    value: "true"
  # For `kubectl exec` and the probes. A hostPath would copy the host's mounts into each new container.
  - name: MOUNTWARDEN_SOCKET
    value: {{ printf "/proc/1/root%s/api/v1.sock" (.Values.agent.env.MOUNTWARDEN_RUN_DIR | default "/run/mountwarden") | quote }}
  - name: MOUNTWARDEN_MOUNT_ROOT
    value: {{ prepend .Values.agent.mountRoots .Values.kubeletDir | join ":" | quote }}
  {{- if or .Values.featureFile.enabled .Values.uninstall.enabled }}
  - name: MOUNTWARDEN_FEATURE_FILE
    value: {{ .Values.featureFile.path | quote }}
  {{- end }}
  {{- $values := dict "MEMORY_BUDGET" "agent.memoryBudget" "MOUNT_ROOT" "agent.mountRoots" "SOURCE_ROOT" "agent.sourceRoots"
        "POLICY" "agent.policy" "ECHO_LINES" "agent.echoLines" "FEATURE_FILE" "featureFile.path" "METRICS_ADDRESS" "metrics.address"
        "METRICS_LABEL" "metrics.unitLabels" "SOCKET" "MOUNTWARDEN_RUN_DIR" "ENTER_HOST" "nothing" }}
  {{- range $name, $value := .Values.agent.env }}
  {{- with get $values (trimPrefix "MOUNTWARDEN_" $name) }}
  {{- fail (printf "agent.env: the chart sets %s; set %s instead" $name .) }}
  {{- end }}
  - name: {{ $name | quote }}
    value: {{ $value | quote }}
  {{- end }}
{{- end }}
