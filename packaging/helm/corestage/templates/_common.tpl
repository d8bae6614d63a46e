{{/* Most of these take a set of pods: its values, with `root`, `name` and `component` added. */}}

{{- define "corestage.fullName" -}}
{{- $name := printf "%s-%s" .root.Release.Name .name -}}
{{- if gt (len $name) 45 -}}
{{- fail (printf "%s has over 45 characters, so shorten the name of the release or of the broker" $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "corestage.domain" -}}
{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/* What follows a pod's name in DNS. */}}
{{- define "corestage.podDomain" -}}
{{ include "corestage.fullName" . }}-pods.{{ include "corestage.domain" .root }}
{{- end -}}

{{/* A broker must register with each name server, so it cannot use their Service. */}}
{{- define "corestage.namesrvAddr" -}}
{{- $set := dict "root" . "name" "namesrv" -}}
{{- range $number := until (int .Values.nameServer.replicas) -}}
{{ if $number }};{{ end }}{{ include "corestage.fullName" $set }}-{{ $number }}.{{ include "corestage.podDomain" $set }}:9876
{{- end -}}
{{- end -}}

{{- define "corestage.keysSecret" -}}
{{ .Values.keys.existingSecret | default (printf "%s-keys" .Release.Name) }}
{{- end -}}

{{- define "corestage.releaseLabels" -}}
app.kubernetes.io/name: corestage
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "corestage.labels" -}}
{{ include "corestage.releaseLabels" .root }}
app.kubernetes.io/component: {{ .component }}
{{- if ne .component "namesrv" }}
corestage/broker: {{ .name | quote }}
{{- end }}
{{- end -}}

{{/* Takes `fixed`, the chart's own keys, with `config`, the user's, and `reserved`, more keys that the user may not set. */}}
{{- define "corestage.properties" -}}
{{- range $key, $value := .config -}}
{{- if or (hasKey $.fixed $key) (has $key $.reserved) -}}
{{- fail (printf "the chart sets %s itself, so remove it from config" $key) -}}
{{- end -}}
{{- end -}}
{{- range $keys := list .fixed (.config | default dict) -}}
{{- range $key, $value := $keys -}}
{{- if not (kindIs "invalid" $value) -}}
{{- /* Helm reads every number as a float, and would print a large one with an exponent. */ -}}
{{ $key }} = {{ if kindIs "float64" $value }}{{ int64 $value }}{{ else }}{{ toString $value | replace "\\" "\\\\" }}{{ end }}
{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- define "corestage.tlsProperties" -}}
{{- with .Values.tls -}}
{{- if .existingSecret -}}
tls.server.mode = {{ .mode }}
tls.server.certPath = /secrets/tls/tls.crt
tls.server.keyPath = /secrets/tls/tls.key
tls.client.certPath = /secrets/tls/tls.crt
tls.client.keyPath = /secrets/tls/tls.key
tls.client.trustCertPath = /secrets/tls/ca.crt
{{- if .requireClientCertificate }}
tls.server.need.client.auth = require
tls.server.trustCertPath = /secrets/tls/ca.crt
{{- end }}
{{- else if .requireClientCertificate -}}
{{- fail "tls.requireClientCertificate needs tls.existingSecret" -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The servers and the commands both look in /etc/rocketmq. */}}
{{- define "corestage.tlsMounts" -}}
{{- if .Values.tls.existingSecret }}
- { name: tls, mountPath: /secrets/tls, readOnly: true }
- { name: tls-config, mountPath: /etc/rocketmq, readOnly: true }
{{- end }}
{{- end -}}

{{- define "corestage.tlsVolumes" -}}
{{- with .Values.tls.existingSecret }}
- name: tls
  secret: { secretName: {{ quote . }}, defaultMode: 288 }
- name: tls-config
  configMap: { name: {{ $.Release.Name }}-tls-config }
{{- end }}
{{- end -}}

{{/* What every container has. With `seccompProfile` it has that one in place of the pod's. */}}
{{- define "corestage.container" -}}
{{- with .root.Values.image -}}
image: "{{ .repository }}:{{ .tag | default $.root.Chart.AppVersion }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
resources: {{ toJson .resources }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  {{- with .seccompProfile }}
  seccompProfile: { type: Localhost, localhostProfile: {{ quote . }} }
  {{- end }}
{{- end -}}

{{/* /healthz answers while a store is recovered, so a long start needs no long patience. */}}
{{- define "corestage.probes" -}}
startupProbe:
  httpGet: { path: /healthz, port: monitor }
  periodSeconds: 2
  timeoutSeconds: 10
  failureThreshold: 150
livenessProbe:
  httpGet: { path: /healthz, port: monitor }
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 3
readinessProbe:
  httpGet: { path: /readyz, port: monitor }
  periodSeconds: 2
  timeoutSeconds: 10
  failureThreshold: 2
{{- end -}}

{{- define "corestage.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{ toJson .root.Values.podSecurityContext }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with .nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- with .priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end -}}

{{- define "corestage.antiAffinity" -}}
{{- $selector := dict "matchLabels" (include "corestage.labels" . | fromYaml) | toJson -}}
affinity:
  podAntiAffinity:
    {{- if eq .antiAffinity "required" }}
    requiredDuringSchedulingIgnoredDuringExecution:
      - { topologyKey: kubernetes.io/hostname, labelSelector: {{ $selector }} }
    {{- end }}
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm: { topologyKey: topology.kubernetes.io/zone, labelSelector: {{ $selector }} }
      - weight: 100
        podAffinityTerm: { topologyKey: kubernetes.io/hostname, labelSelector: {{ $selector }} }
{{- end -}}

{{- define "corestage.claim" -}}
volumeClaimTemplates:
  - metadata:
      name: data
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .storage.className }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources:
        requests: { storage: {{ .storage.size }} }
{{- end -}}

{{/* Gives each pod its name in DNS. Pods must find each other before any of them is ready. */}}
{{- define "corestage.headlessService" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "corestage.fullName" . }}-pods
  labels: {{- include "corestage.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "corestage.labels" . | nindent 4 }}
  ports:
    - { name: monitor, port: 5557, targetPort: monitor }
{{- end -}}

{{- define "corestage.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "corestage.fullName" . }}
  labels: {{- include "corestage.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "corestage.labels" . | nindent 6 }}
{{- end -}}
