{{- if not .Values.keys.existingSecret }}
{{- $name := include "corestage.keysSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "corestage.releaseLabels" . | nindent 4 }}
  annotations:
    # It outlives the release, as the volumes do.
    helm.sh/resource-policy: keep
data:
  {{- range list "replicationSecret" "adminSecretKey" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- with include "corestage.tlsProperties" . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name }}-tls-config
  labels: {{- include "corestage.releaseLabels" $ | nindent 4 }}
data:
  tls.properties: | {{- . | nindent 4 }}
{{- end }}
