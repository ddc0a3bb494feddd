{{- /* Each entry of csi.runtimes has a DaemonSet, so that a bad image holds up neither the driver nor another runtime. */}}

{{- /* A container that runs a step of mountwarden-runtime. `$$` keeps kubelet from expanding variables. */}}
{{- define "mountwarden.runtime.step" -}}
name: {{ index .command 1 }}
image: {{ .image | trim | quote }}
imagePullPolicy: {{ .pullPolicy }}
command: {{ toJson .command | replace "$" "$$" }}
workingDir: /
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ .resources | default (dict "requests" (dict "cpu" "1m" "memory" "16Mi")) | toJson }}
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {{ toJson (dict "drop" (list "ALL") "add" (.capabilities | default list)) }}
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{- if and .Values.csi.enabled (not .Values.uninstall.enabled) }}
{{- $csi := .Values.csi }}
{{- range $name, $runtime := $csi.runtimes }}
{{- if $runtime }}
{{- if not (regexMatch "^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$" $name) }}
{{- fail (printf "csi.runtimes: %q is part of a pod's name; use at most 32 lower-case letters, digits and inner dashes" $name) }}
{{- end }}
{{- range $file, $_ := $.Files.Glob "profiles/*.yaml" }}
{{- if eq $name (get ($.Files.Get $file | fromYaml) "runtime") }}
{{- fail (printf "csi.runtimes: the driver's image has a runtime called %s; choose another name, such as my-%s" $name $name) }}
{{- end }}
{{- end }}
{{- $labels := include "mountwarden.labels" (list $ "runtime" $name) }}
{{- $ours := dict "image" (include "mountwarden.imageReference" (list $ $csi.image)) "pullPolicy" $csi.image.pullPolicy "resources" $runtime.resources }}
{{- $pack := list "/.mountwarden/mountwarden-runtime" "pack" }}
{{- range $runtime.extraFiles }}
{{- $pack = append $pack (printf "--file=%s" .) }}
{{- end }}
{{- $pack = concat $pack (list "/.mountwarden/runtime.tar" $runtime.program) ($runtime.extraPrograms | default list) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $.Release.Name }}-runtime-{{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "mountwarden.selector" (list $ "runtime" $name) | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ $csi.maxUnavailable | default "10%" }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
      annotations: {{ toJson $csi.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- $pod := pick $csi "priorityClassName" "tolerations" "affinity" }}
      {{- range $key, $value := $runtime }}{{ $_ := set $pod $key $value }}{{ end }}
      {{- $_ := set $pod "nodeSelector" (merge (dict) ($runtime.nodeSelector | default dict) $csi.nodeSelector) }}
      {{- include "mountwarden.nodeScheduling" (list $ $pod) | nindent 6 }}
      {{- with $csi.seLinuxOptions }}
      securityContext:
        seLinuxOptions: {{ toJson . }}
      {{- end }}
      initContainers:
        - {{ include "mountwarden.runtime.step" (set (deepCopy $ours) "command" (list "/usr/bin/mountwarden-runtime" "copy" (first $pack))) | indent 10 | trim }}
          volumeMounts:
            - {name: work, mountPath: /.mountwarden}
        # DAC_OVERRIDE reads the files that belong to the image's own user.
        - {{ include "mountwarden.runtime.step" (dict "image" $runtime.image "pullPolicy" ($runtime.pullPolicy | default "IfNotPresent") "resources" $runtime.resources "command" $pack "capabilities" (list "DAC_OVERRIDE")) | indent 10 | trim }}
          volumeMounts:
            - {name: work, mountPath: /.mountwarden}
      containers:
        - {{ include "mountwarden.runtime.step" (set (deepCopy $ours) "command" (list "/usr/bin/mountwarden-runtime" "provide" "--probe-address=:9808" $name "/.mountwarden/runtime.tar")) | indent 10 | trim }}
          readinessProbe:
            httpGet: {path: /readyz, port: 9808}
            periodSeconds: 5
            timeoutSeconds: 10
          volumeMounts:
            - {name: work, mountPath: /.mountwarden, readOnly: true}
            - {name: agent, mountPath: /run/mountwarden/api, readOnly: true}
      volumes:
        - name: work
          emptyDir: {}
        - name: agent
          hostPath:
            path: {{ include "mountwarden.csi.agentSocketDir" $ }}
            type: DirectoryOrCreate
{{- end }}
{{- end }}
{{- end }}
