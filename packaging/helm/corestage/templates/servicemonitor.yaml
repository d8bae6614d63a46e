{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $.Release.Name }}
  labels: {{ merge (include "corestage.releaseLabels" $ | fromYaml) .labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "corestage.releaseLabels" $ | nindent 6 }}
  endpoints:
    # Only the headless Services have this port, so each pod is scraped once, ready or not.
    - port: monitor
      path: /metrics
      interval: {{ .interval }}
      # The alert rules expect this name.
      relabelings:
        - { action: replace, targetLabel: job, replacement: corestage }
{{- end }}
{{- end }}
