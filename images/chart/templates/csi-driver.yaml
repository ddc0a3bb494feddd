{{- define "mountwarden.csi.agentSocketDir" -}}
{{- $runDir := .Values.agent.env.MOUNTWARDEN_RUN_DIR | default "/run/mountwarden" }}
{{- .Values.csi.agentSocketDir | default (printf "%s/api" $runDir) | quote }}
{{- end }}

{{- define "mountwarden.csi.config" -}}
{{- $csi := .Values.csi }}
{{- $profiles := dict }}
{{- range $csi.shippedProfiles }}
{{- $text := $.Files.Get (printf "profiles/%s.yaml" .) | required (printf "csi.shippedProfiles: the chart has no profile %q; define it in csi.profiles" .) }}
{{- $profile := fromYaml $text }}
{{- /* A profile whose command line the operator has changed may need root. */}}
{{- if pick (get $csi.profiles . | default dict) "runtime" "program" "args" "user" "capabilities" }}
{{- $_ := unset $profile "user" }}
{{- end }}
{{- $_ := set $profiles . $profile }}
{{- end }}
{{- $config := pick $csi "inlineEndpoints" "memoryPerVolume" "namespaceSharePercent" "nodeDirectorySize" "sidecars" }}
{{- $_ := set $config "profiles" (mergeOverwrite $profiles (deepCopy $csi.profiles)) }}
{{- toYaml $config }}
{{- end }}

{{- if and .Values.csi.enabled (not .Values.uninstall.enabled) }}
{{- $csi := .Values.csi }}
{{- $config := include "mountwarden.csi.config" . | fromYaml }}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.mountwarden
  labels:
    {{- include "mountwarden.labels" (list . "csi") | nindent 4 }}
spec:
  attachRequired: false
  podInfoOnMount: true
  # Each republish brings the current Secret and token.
  requiresRepublish: true
  # kubelet still passes the fsGroup to the driver.
  fsGroupPolicy: None
  volumeLifecycleModes: [Persistent, Ephemeral]
  {{- /* The API refuses an audience that is listed twice. */}}
  {{- $tokens := dict }}
  {{- range $config.profiles }}
  {{- with .tokenAudience }}{{ $_ := set $tokens . (dict "audience" .) }}{{ end }}
  {{- end }}
  {{- range $csi.tokenRequests }}{{ $_ := set $tokens .audience . }}{{ end }}
  {{- with $tokens }}
  tokenRequests:
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
  {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-csi
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mountwarden.labels" (list . "csi") | nindent 4 }}
data:
  config.yaml: |
    {{- toYaml $config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-csi
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mountwarden.labels" (list . "csi") | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "mountwarden.selector" (list . "csi") | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      {{- /* On a full node, the scheduler would evict another pod to fit a second critical pod's request. */}}
      {{- $surge := dig "maxSurge" "" $csi | toString | default (or $csi.resources $csi.maxUnavailable | empty | ternary "10%" "0") }}
      maxSurge: {{ $surge }}
      maxUnavailable: {{ has $surge (list "0" "0%") | ternary ($csi.maxUnavailable | default "10%") 0 }}
  template:
    metadata:
      labels:
        {{- include "mountwarden.labels" (list . "csi") | nindent 8 }}
      annotations:
        {{- toYaml (merge (dict "mountwarden/config" (toJson $config | sha256sum)) $csi.podAnnotations) | nindent 8 }}
    spec:
      {{- if include "mountwarden.csi.hasAPIAccess" . }}
      serviceAccountName: {{ .Release.Name }}-csi
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      enableServiceLinks: false
      {{- include "mountwarden.nodeScheduling" (list . $csi) | nindent 6 }}
      containers:
        - name: driver
          {{- include "mountwarden.image" (list . $csi.image) | nindent 10 }}
          args:
            - --node=$(NODE_NAME)
            - {{ printf "--kubelet-dir=%s" .Values.kubeletDir | quote }}
            - --probe-address=:9808
            {{- $sizes := include "mountwarden.sizes" . | fromYaml }}
            {{- if and .Values.agent.enabled (not (or $sizes.budget .Values.agent.pools $csi.agentSocketDir)) }}
            - --memory-ceiling={{ $sizes.ceiling }}
            {{- end }}
            {{- if $csi.events }}
            - --events
            {{- end }}
            {{- if include "mountwarden.csi.readsClaims" . }}
            - --claim-annotations
            {{- end }}
            {{- with $csi.startupTaint }}
            - {{ printf "--startup-taint=%s" . | quote }}
            {{- end }}
            {{- if .Values.metrics.enabled }}
            - --metrics-address=:9809
          ports:
            - {name: metrics, containerPort: 9809}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          securityContext:
            # The agent's socket and kubelet's folders are owned by root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
            {{- with $csi.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
          resources: {{ toJson $csi.resources }}
          readinessProbe:
            httpGet: {path: /readyz, port: 9808}
            periodSeconds: 5
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /livez, port: 9808}
            periodSeconds: 60
            timeoutSeconds: 20
          volumeMounts:
            - {name: agent, mountPath: /run/mountwarden/api, readOnly: true}
            - {name: plugin, mountPath: /plugin}
            - {name: registry, mountPath: /registry}
            - {name: config, mountPath: /etc/mountwarden-csi, readOnly: true}
      volumes:
        # Mount the folder and not the socket, because each agent makes a new socket.
        - name: agent
          hostPath:
            path: {{ include "mountwarden.csi.agentSocketDir" . }}
            type: DirectoryOrCreate
        - name: plugin
          hostPath:
            path: {{ printf "%s/plugins/csi.mountwarden" .Values.kubeletDir | clean | quote }}
            type: DirectoryOrCreate
        - name: registry
          hostPath:
            path: {{ printf "%s/plugins_registry" .Values.kubeletDir | clean | quote }}
            type: Directory
        - name: config
          configMap:
            name: {{ .Release.Name }}-csi
{{- end }}
