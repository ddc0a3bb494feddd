{{- define "mountwarden.addition" -}}
metadata:
  name: {{ .root.Release.Name }}{{ .suffix }}
  namespace: {{ .root.Release.Namespace }}
  labels:
    {{- $agent := list .root "agent" }}
    {{- /* Prometheus may select by a standard label, such as part-of, so the operator's value wins. */}}
    {{- toYaml (merge (include "mountwarden.selector" $agent | fromYaml) .labels (include "mountwarden.labels" $agent | fromYaml)) | nindent 4 }}
{{- end }}

{{- $metrics := .Values.metrics }}
{{- if and $metrics.podMonitor.enabled (not $metrics.enabled) }}
{{- fail "metrics.podMonitor has no port to scrape; set metrics.enabled too" }}
{{- end }}
{{- if and $metrics.podMonitor.enabled (include "mountwarden.serves" .) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "mountwarden.addition" (dict "root" . "suffix" "" "labels" $metrics.podMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "mountwarden.selector" (list . "agent") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      # Keeps a series continuous when the agent's pod is replaced.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: pod}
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
