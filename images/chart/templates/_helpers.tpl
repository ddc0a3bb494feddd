{{/*
The labels that select a component's pods. A selector is immutable, so these must never change.
Takes (list ROOT COMPONENT), such as (list $ "csi"). A runtime adds its name to the list.
*/}}
{{- define "mountwarden.selector" -}}
{{- $component := index . 1 -}}
app.kubernetes.io/name: mountwarden{{ if ne $component "agent" }}-{{ $component }}{{ end }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- if eq $component "runtime" }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}
{{- end }}

{{/* All labels of a component's objects and pods. Takes the same list. */}}
{{- define "mountwarden.labels" -}}
{{- $root := first . -}}
{{ include "mountwarden.selector" . }}
{{- if ne (index . 1) "runtime" }}
app.kubernetes.io/component: {{ last . }}
{{- end }}
app.kubernetes.io/part-of: mountwarden
app.kubernetes.io/version: {{ $root.Chart.AppVersion | replace "+" "_" | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" | trunc 63 | trimAll "-._" }}
{{- end }}

{{/* The reference of one of our images. Takes (list ROOT IMAGE), such as (list $ .Values.csi.image). */}}
{{- define "mountwarden.imageReference" -}}
{{- $image := last . -}}
{{ $image.repository }}:{{ $image.tag | default (first .).Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* A container's image settings. Takes the same list. */}}
{{- define "mountwarden.image" -}}
image: {{ include "mountwarden.imageReference" . | quote }}
imagePullPolicy: {{ (last .).pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/*
A pod's priority, placement and pull Secrets. Takes (list ROOT VALUES), where VALUES are the workload's.
*/}}
{{- define "mountwarden.scheduling" -}}
{{- $pod := pick (last .) "priorityClassName" "tolerations" "nodeSelector" "affinity" }}
{{- $_ := set $pod "imagePullSecrets" (first .).Values.imagePullSecrets }}
{{- range $key, $value := $pod }}
{{- if not $value }}{{ $_ := unset $pod $key }}{{ end }}
{{- end }}
{{- if $pod }}{{ toYaml $pod }}{{ end }}
{{- end }}

{{/*
The same for a DaemonSet, which also follows controlPlanes. Takes (list ROOT VALUES EXPRESSION...).
A node must match each EXPRESSION, besides the workload's own affinity.
*/}}
{{- define "mountwarden.nodeScheduling" -}}
{{- $root := first . }}
{{- $pod := include "mountwarden.nodeValues" (index . 1) | fromJson }}
{{- $required := slice . 2 | compact }}
{{- if not (include "mountwarden.onControlPlanes" $root) }}
{{- $required = append $required (dict "key" (include "mountwarden.controlPlaneKey" .) "operator" "DoesNotExist") }}
{{- end }}
{{- if $required }}
{{- /* Any one term admits a node, so each gets the expressions. */}}
{{- $terms := dig "affinity" "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" list $pod | default (list dict) }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $required) }}
{{- end }}
{{- $nodeAffinity := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- $pod = mergeOverwrite $pod (dict "affinity" (dict "nodeAffinity" $nodeAffinity)) }}
{{- end }}
{{- include "mountwarden.scheduling" (list $root $pod) }}
{{- end }}

{{/* A DaemonSet's values as JSON, with the defaults that `helm upgrade --reuse-values` from 0.1.0 does not bring. */}}
{{- define "mountwarden.nodeValues" -}}
{{- $values := dict "priorityClassName" "system-node-critical" "tolerations" (list (dict "operator" "Exists")) }}
{{- range $key, $value := . }}{{ $_ := set $values $key $value }}{{ end }}
{{- toJson $values }}
{{- end }}

{{/* The key of a control plane's label, and of its taint. */}}
{{- define "mountwarden.controlPlaneKey" -}}
node-role.kubernetes.io/control-plane
{{- end }}

{{/*
Why the DaemonSets run on control planes, or nothing if they do not. No toleration can say "every taint but this one",
and affinity sees only labels. So `auto` looks at the cluster.
*/}}
{{- define "mountwarden.onControlPlanes" -}}
{{- $key := include "mountwarden.controlPlaneKey" . }}
{{- $mode := .Values.controlPlanes | default "auto" }}
{{- $why := eq $mode "always" | ternary "controlPlanes is always" "" }}
{{- if eq $mode "auto" }}
{{- /* Mounts there would be left with no agent, and their pods could not be deleted. */}}
{{- range list .Release.Name (printf "%s-csi" .Release.Name) }}
{{- $installed := lookup "apps/v1" "DaemonSet" $.Release.Namespace . }}
{{- if and $installed (not (contains $key (toJson $installed.spec.template.spec.affinity))) }}
{{- $why = "they did before this upgrade" }}
{{- end }}
{{- end }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if and (hasKey (.metadata.labels | default dict) $key) (not (contains (quote $key) (toJson .spec.taints))) }}
{{- $why = printf "%s takes workloads" .metadata.name }}
{{- end }}
{{- end }}
{{- end }}
{{- $why }}
{{- end }}

{{/* Whether the agent runs `serve`, as opposed to being disabled or uninstalling. */}}
{{- define "mountwarden.serves" -}}
{{- if and .Values.agent.enabled (not .Values.uninstall.enabled) }}true{{ end }}
{{- end }}

{{/* The container settings that `serve` and `uninstall` both need. */}}
{{- define "mountwarden.onHost" -}}
{{ include "mountwarden.image" (list . .Values.agent.image) }}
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
  {{- $values := dict "MEMORY_BUDGET" "agent.memoryBudget" "MEMORY_RESERVATION" "agent.memoryCeiling" "MOUNT_ROOT" "agent.mountRoots" "SOURCE_ROOT" "agent.sourceRoots"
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
