{{- define "mountwarden.provisioner.metadata" -}}
metadata:
  name: {{ .Release.Name }}-provisioner
  labels:
    {{- include "mountwarden.labels" (list . "provisioner") | nindent 4 }}
{{- end }}

{{- /* `helm upgrade --reuse-values` from a chart with no provisioner brings no defaults for it. */}}
{{- $provisioner := .Values.csi.provisioner | default (dict "enabled" true "nodeSelector" .Values.csi.nodeSelector "priorityClassName" "system-cluster-critical") }}
{{- if and .Values.csi.enabled $provisioner.enabled (not .Values.uninstall.enabled) }}
{{- $name := printf "%s-provisioner" .Release.Name }}
{{- $config := include "mountwarden.csi.config" . | fromYaml }}
{{- $runtimes := list }}
{{- range $config.profiles }}
{{- if .claims }}
{{- $runtimes = append $runtimes (.claims.runtime | default .runtime | default .extends) | compact | uniq }}
{{- end }}
{{- end }}
{{- /* Where the host runs the agent, the chart cannot know its source roots. */}}
{{- $hasLocalClaims := or .Values.agent.sourceRoots .Values.agent.policy (not .Values.agent.enabled) }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "mountwarden.provisioner.metadata" . }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "mountwarden.provisioner.metadata" . }}
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch, update]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [update]}
  - {apiGroups: [""], resources: [nodes, secrets], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "mountwarden.provisioner.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "mountwarden.provisioner.metadata" . }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ $name }}], verbs: [create]}
  - {apiGroups: [""], resources: [podtemplates], resourceNames: [{{ $name }}], verbs: [get]}
  {{- if $hasLocalClaims }}
  - {apiGroups: [""], resources: [pods], verbs: [get, create, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "mountwarden.provisioner.metadata" . }}
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
{{ include "mountwarden.provisioner.metadata" . }}
  namespace: {{ .Release.Namespace }}
spec:
  # Only one may run.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "mountwarden.selector" (list . "provisioner") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "mountwarden.labels" (list . "provisioner") | nindent 8 }}
      annotations:
        mountwarden/config: {{ toJson $config | sha256sum }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      # Daemons use the host's network, and an endpoint must mean the same here. The provisioner opens no port.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- include "mountwarden.scheduling" (list . $provisioner) | nindent 6 }}
      containers:
        - name: provisioner
          {{- include "mountwarden.image" (list . .Values.csi.image) | nindent 10 }}
          command: [/usr/bin/mountwarden-provisioner]
          args:
            - --namespace={{ .Release.Namespace }}
            - --name={{ $name }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # To run a profile's commands in their runtime as another user, and to end them.
              add: [SYS_CHROOT, SETUID, SETGID, KILL]
            seccompProfile:
              type: RuntimeDefault
          {{- with $provisioner.resources }}
          resources: {{ toJson . }}
          {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/mountwarden-csi, readOnly: true}
            - {name: work, mountPath: /scratch}
            {{- range $index, $runtime := $runtimes }}
            - {name: secrets-{{ $index }}, mountPath: {{ printf "/scratch/%s/run" $runtime | quote }}}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ .Release.Name }}-csi
        - name: work
          emptyDir: {}
        {{- range $index, $_ := $runtimes }}
        - name: secrets-{{ $index }}
          emptyDir: {medium: Memory}
        {{- end }}
{{- if $hasLocalClaims }}
---
# The provisioner runs one such pod on a node to make, resize or delete a claim's directory.
apiVersion: v1
kind: PodTemplate
{{ include "mountwarden.provisioner.metadata" . }}
  namespace: {{ .Release.Namespace }}
template:
  metadata:
    labels:
      {{- include "mountwarden.labels" (list . "directory") | nindent 6 }}
  spec:
    restartPolicy: Never
    automountServiceAccountToken: false
    enableServiceLinks: false
    {{- $driver := include "mountwarden.nodeValues" .Values.csi | fromJson }}
    {{- include "mountwarden.scheduling" (list . (pick $driver "priorityClassName" "tolerations")) | nindent 4 }}
    containers:
      - name: task
        {{- include "mountwarden.image" (list . .Values.csi.image) | nindent 8 }}
        command: [/usr/bin/mountwarden-provisioner]
        securityContext:
          # The agent's socket is owned by root.
          runAsUser: 0
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
          seccompProfile:
            type: RuntimeDefault
          {{- with .Values.csi.seLinuxOptions }}
          seLinuxOptions: {{ toJson . }}
          {{- end }}
        {{- with $provisioner.taskResources }}
        resources: {{ toJson . }}
        {{- end }}
        volumeMounts:
          - {name: agent, mountPath: /run/mountwarden/api, readOnly: true}
    volumes:
      - name: agent
        hostPath:
          path: {{ include "mountwarden.csi.agentSocketDir" . }}
          type: DirectoryOrCreate
{{- end }}
{{- end }}
