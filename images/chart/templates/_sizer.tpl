{{/* The amounts of the elastic budget, with the defaults that `helm upgrade --reuse-values` from 0.1.0 does not bring. */}}
{{- define "mountwarden.sizes" -}}
{{- $fixed := "1Gi" -}}
idle: 64Mi
fixed: {{ $fixed }}
{{- /* Empty if the budget is elastic. In-place resize is on by default since 1.33. */}}
budget: {{ .Values.agent.memoryBudget | default (semverCompare ">=1.33.0-0" .Capabilities.KubeVersion.Version | ternary "" $fixed) | quote }}
ceiling: {{ .Values.agent.memoryCeiling | default "8Gi" | quote }}
headroom: {{ dig "memoryHeadroom" "128Mi" .Values.agent | quote }}
{{- end }}

{{/* The sizer and its rights. Takes (list ROOT SCHEDULING), where SCHEDULING is that of the agents that it sizes. */}}
{{- define "mountwarden.sizer" }}
{{- $root := first . }}
{{- $name := printf "%s-sizer" $root.Release.Name }}
{{- $namespace := $root.Release.Namespace }}
{{- $labels := include "mountwarden.labels" (list $root "sizer") }}
{{- $sizes := include "mountwarden.sizes" $root | fromYaml }}
{{- $values := $root.Values.sizer | default dict }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels:
    {{- $labels | nindent 4 }}
{{- $reads := list (dict "resources" (list "nodes") "verbs" (list "get")) (dict "resources" (list "pods") "verbs" (list "list")) }}
{{- $writes := list (dict "resources" (list "pods/resize") "verbs" (list "patch")) }}
{{- range $kind, $rules := dict "ClusterRole" $reads "Role" $writes }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  labels:
    {{- $labels | nindent 4 }}
rules:
  {{- range $rules }}
  - {apiGroups: [""], resources: {{ toJson .resources }}, verbs: {{ toJson .verbs }}}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  labels:
    {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
{{- end }}
---
# RBAC cannot name a DaemonSet's pods, so this keeps each sizer to the agent of its own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/resize]}
  matchConditions:
    - name: sizer
      expression: request.userInfo.username == "system:serviceaccount:{{ $namespace }}:{{ $name }}"
  validations:
    - expression: >-
        oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.name == "{{ $root.Release.Name }}") &&
        oldObject.spec.nodeName in request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([])
      reason: Forbidden
      message: a sizer may resize only the agent's pod on its own node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "mountwarden.selector" (list $root "sizer") | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ $root.Values.agent.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- $labels | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      # Like the agent, it needs no pod network.
      hostNetwork: true
      enableServiceLinks: false
      {{- if $root.Values.uninstall.enabled }}
      # No node has this label. The objects stay in the manifest, so that deleting it deletes them.
      nodeSelector: {mountwarden/uninstalled: "true"}
      {{- else }}
      {{- last . | nindent 6 }}
      {{- end }}
      containers:
        - name: sizer
          {{- include "mountwarden.image" (list $root $root.Values.agent.image) | nindent 10 }}
          command:
            - /usr/bin/mountwarden-sizer
            - --node=$(NODE_NAME)
            - --namespace={{ $namespace }}
            - --daemon-set={{ $root.Release.Name }}
            {{- range list "idle" "headroom" "fixed" }}
            - --{{ . }}={{ get $sizes . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: GOMAXPROCS, value: "1"}
          securityContext:
            # The agent's socket is owned by root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
            {{- with $values.seLinuxOptions }}
            seLinuxOptions: {{ toJson . }}
            {{- end }}
          resources: {{ toJson ($values.resources | default dict) }}
          volumeMounts:
            - {name: agent, mountPath: /run/mountwarden/api, readOnly: true}
      volumes:
        - name: agent
          hostPath:
            path: {{ printf "%s/api" ($root.Values.agent.env.MOUNTWARDEN_RUN_DIR | default "/run/mountwarden") | quote }}
            type: DirectoryOrCreate
{{- end }}
