{{- define "mountwarden.addition" -}}
metadata:
  name: {{ .root.Release.Name }}{{ .suffix }}
  namespace: {{ .root.Release.Namespace }}
  labels:
    {{- $of := list .root (.component | default "agent") }}
    {{- /* Prometheus may select by a standard label, such as part-of, so the operator's value wins. */}}
    {{- toYaml (merge (include "mountwarden.selector" $of | fromYaml) .labels (include "mountwarden.labels" $of | fromYaml)) | nindent 4 }}
{{- end }}

{{- $metrics := .Values.metrics }}
{{- if and $metrics.podMonitor.enabled (not $metrics.enabled) }}
{{- fail "metrics.podMonitor has no port to scrape; set metrics.enabled too" }}
{{- end }}
{{- $runs := dict "agent" (include "mountwarden.serves" .) "csi" (and .Values.csi.enabled (not .Values.uninstall.enabled)) }}
{{- range $component, $suffix := dict "agent" "" "csi" "-csi" }}
{{- if and $metrics.podMonitor.enabled (get $runs $component) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "mountwarden.addition" (dict "root" $ "component" $component "suffix" $suffix "labels" $metrics.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "mountwarden.selector" (list $ $component) | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # Keeps a series continuous when a pod is replaced.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: pod}
{{- end }}
{{- end }}
{{- if $metrics.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "mountwarden.addition" (dict "root" . "suffix" "" "labels" $metrics.alerts.labels) }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "mountwarden.addition" (dict "root" . "suffix" "-dashboard" "labels" $metrics.dashboard.labels) }}
data:
  mountwarden.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
