{{- /* `events: false` has always meant a driver with no API token, so it turns this off too. */}}
{{- define "mountwarden.csi.readsClaims" -}}
{{- if dig "claimAnnotations" .Values.csi.events .Values.csi }}true{{ end }}
{{- end }}

{{- define "mountwarden.csi.hasAPIAccess" -}}
{{- if or .Values.csi.events .Values.csi.startupTaint (include "mountwarden.csi.readsClaims" .) }}true{{ end }}
{{- end }}

{{- $csi := .Values.csi }}
{{- if and $csi.enabled (not .Values.uninstall.enabled) (include "mountwarden.csi.hasAPIAccess" .) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-csi
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "mountwarden.labels" (list . "csi") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-csi
  labels:
    {{- include "mountwarden.labels" (list . "csi") | nindent 4 }}
rules:
  {{- if $csi.events }}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
  {{- if include "mountwarden.csi.readsClaims" . }}
  - {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [get]}
  {{- end }}
  {{- if $csi.startupTaint }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}-csi
  labels:
    {{- include "mountwarden.labels" (list . "csi") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-csi}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-csi, namespace: {{ .Release.Namespace }}}
{{- end }}
