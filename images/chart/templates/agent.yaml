{{- if .Values.agent.enabled }}
{{- $agent := .Values.agent }}
{{- $pooled := list }}
{{- $names := list "default" }}
{{- range $agent.pools }}
{{- $pooled = concat $pooled .values }}
{{- $names = append $names .name }}
{{- end }}
{{- if ne (len $pooled) (len (uniq $pooled)) }}
{{- fail "agent.pools: a value is listed twice, which would put two agents on a node; keep it in one pool" }}
{{- end }}
{{- if ne (len $names) (len (uniq $names)) }}
{{- fail "agent.pools: a name is used twice, or is \"default\"; give each pool its own" }}
{{- end }}
{{- if contains "\"memory\"" (toJson $agent.resources) }}
{{- fail "agent.resources: the pod's memory is that of all mounts; set agent.memoryCeiling or agent.memoryBudget instead" }}
{{- end }}
{{- $sizes := include "mountwarden.sizes" . | fromYaml }}
{{- range $pool := prepend $agent.pools (dict "name" "default" "memoryBudget" $sizes.budget) }}
{{- $inPool := dict "key" $agent.poolLabel "operator" (empty $pool.values | ternary "NotIn" "In") "values" ($pool.values | default $pooled) }}
{{- $scheduling := include "mountwarden.nodeScheduling" (list $ $agent (and $pooled $inPool)) }}
{{- if not $pool.memoryBudget }}
{{- include "mountwarden.sizer" (list $ $scheduling) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $.Release.Name }}{{ if $pool.values }}-pool-{{ $pool.name }}{{ end }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "mountwarden.labels" (list $ "agent") | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "mountwarden.selector" (list $ "agent") | nindent 6 }}
      mountwarden/pool: {{ $pool.name | quote }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ $agent.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "mountwarden.labels" (list $ "agent") | nindent 8 }}
        mountwarden/pool: {{ $pool.name | quote }}
      {{- if or $agent.policy $agent.podAnnotations }}
      annotations:
        {{- toYaml (merge (dict "mountwarden/policy" (toJson $agent.policy | sha256sum)) $agent.podAnnotations) | nindent 8 }}
      {{- end }}
    spec:
      # Daemons must outlive the pod, and see the pids of their callers.
      hostPID: true
      hostNetwork: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- $scheduling | nindent 6 }}
      {{- if $.Values.uninstall.enabled }}
      initContainers:
        - name: uninstall
          args:
            - uninstall
            - {{ printf "--driver-dir=%s/plugins/csi.mountwarden" $.Values.kubeletDir | quote }}
            {{- if $.Values.uninstall.force }}
            - --force
            {{- end }}
          {{- include "mountwarden.onHost" $ | nindent 10 }}
      containers:
        - name: done
          args: [pause]
          {{- include "mountwarden.image" (list $ $agent.image) | nindent 10 }}
      {{- else }}
      containers:
        - name: agent
          args: [serve]
          {{- include "mountwarden.onHost" $ | nindent 10 }}
            {{- if not $pool.memoryBudget }}
            - name: MOUNTWARDEN_MEMORY_BUDGET
              value: {{ $sizes.ceiling | quote }}
            {{- end }}
            - name: MOUNTWARDEN_MEMORY_{{ empty $pool.memoryBudget | ternary "RESERVATION" "BUDGET" }}
              valueFrom:
                resourceFieldRef: {resource: requests.memory}
            - name: MOUNTWARDEN_ECHO_LINES
              value: {{ $agent.echoLines | int | quote }}
            {{- with $agent.sourceRoots }}
            - name: MOUNTWARDEN_SOURCE_ROOT
              value: {{ join ":" . | quote }}
            {{- end }}
            {{- if $agent.policy }}
            - name: MOUNTWARDEN_POLICY
              value: /etc/mountwarden/policy.yaml
            {{- end }}
            {{- if $.Values.metrics.enabled }}
            - name: HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            - name: MOUNTWARDEN_METRICS_ADDRESS
              value: "[{{ $.Values.metrics.address | default "$(HOST_IP)" }}]:{{ $.Values.metrics.port }}"
            - name: MOUNTWARDEN_METRICS_LABEL
              value: {{ join "," $.Values.metrics.unitLabels | quote }}
          # On the host's network this is a hostPort too, so the pod stays pending while another pod has the port.
          ports:
            - name: metrics
              containerPort: {{ $.Values.metrics.port }}
            {{- end }}
          # The daemons run outside the pod. The pod's request reserves their resources on the node.
          {{- $resources := dict "requests" (dict "memory" ($pool.memoryBudget | default $sizes.idle) "cpu" (toString $agent.cpuRequest)) }}
          resources:
            {{- toYaml (mergeOverwrite $resources (deepCopy ($agent.resources | default dict))) | nindent 12 }}
          {{- range $probe, $timing := dict "startup" (list 3 100) "readiness" (list 30 2) "liveness" (list 60 3) }}
          {{ $probe }}Probe:
            exec:
              command: [mountwarden, health]
            periodSeconds: {{ first $timing }}
            failureThreshold: {{ last $timing }}
            timeoutSeconds: 20
          {{- end }}
          {{- if $agent.policy }}
          volumeMounts:
            - {name: policy, mountPath: /etc/mountwarden, readOnly: true}
      volumes:
        - name: policy
          configMap:
            name: {{ $.Release.Name }}-policy
          {{- end }}
      {{- end }}
{{- end }}
{{- if $agent.policy }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-policy
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mountwarden.labels" (list . "agent") | nindent 4 }}
data:
  policy.yaml: |
    {{- toYaml $agent.policy | nindent 4 }}
{{- end }}
{{- end }}
