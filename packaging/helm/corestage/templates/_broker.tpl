{{/* Every item of `brokers` over the defaults, as JSON. A key that is false or empty overrides too. */}}
{{- define "corestage.brokers" -}}
{{- $all := list -}}
{{- $taken := list "namesrv" -}}
{{- range .Values.brokers -}}
{{- if or (has .name $taken) (hasSuffix "-pods" .name) -}}
{{- fail (printf "the name %s is taken, so give that broker another" .name) -}}
{{- end -}}
{{- $taken = append $taken .name -}}
{{- $all = append $all (mergeOverwrite (deepCopy $.Values.broker) (deepCopy .)) -}}
{{- end -}}
{{- toJson $all -}}
{{- end -}}

{{- define "corestage.stableHost" -}}
{{ .service.host | default (printf "%s.%s" (include "corestage.fullName" .) (include "corestage.domain" .root)) }}
{{- end -}}

{{/* files/prepare replaces @POD@ and @NUMBER@. */}}
{{- define "corestage.brokerConf" -}}
{{- $fixed := dict
  "brokerClusterName" .root.Values.clusterName
  "brokerName" .name
  "brokerIP1" (include "corestage.stableHost" .)
  "namesrvAddr" (include "corestage.namesrvAddr" .root)
  "listenPort" 10911
  "grpcServerPort" 8081
  "metricsPromExporterHost" .root.Values.monitorAddress
  "metricsPromExporterPort" 5557
  "storePathRootDir" "/var/lib/corestage/store"
  "rocketmqHome" "/etc/corestage"
  "aclEnable" .root.Values.acl.enabled
-}}
{{- if gt (int .members) 1 -}}
{{- $peers := list -}}
{{- range $number := until (int .members) -}}
{{- $peers = append $peers (printf "n%d-%s-%d.%s:40911" $number (include "corestage.fullName" $) $number (include "corestage.podDomain" $)) -}}
{{- end -}}
{{- $fixed = mergeOverwrite $fixed (dict
  "brokerIP1" (printf "@POD@.%s" (include "corestage.podDomain" .))
  "stableBrokerAddr" (printf "%s:10911" (include "corestage.stableHost" .))
  "enableDLegerCommitLog" true
  "dLegerPeers" (join ";" $peers)
  "dLegerSelfId" "n@NUMBER@"
) -}}
{{- end -}}
{{- $reserved := list "replicationSecret" "enableDLegerCommitLog" "storePathCommitLog" "metricsExporterType" -}}
{{- include "corestage.properties" (dict "fixed" $fixed "config" .config "reserved" $reserved) -}}
{{- end -}}

{{/* Takes `pod` too, which is the name of the pod whose config it writes. */}}
{{- define "corestage.prepare" -}}
- name: prepare
  {{- include "corestage.container" . | nindent 2 }}
  command: [sh, /chart/prepare, {{ quote .pod }}]
  env:
    - name: POD_NAME
      valueFrom: { fieldRef: { fieldPath: metadata.name } }
  volumeMounts:
    - { name: config, mountPath: /etc/corestage }
    - { name: chart, mountPath: /chart, readOnly: true }
    - { name: keys, mountPath: /secrets/keys, readOnly: true }
    {{- include "corestage.aclMount" .root | nindent 4 }}
{{- end -}}

{{- define "corestage.aclMount" -}}
{{- if .Values.acl.existingSecret -}}
- { name: acl, mountPath: /secrets/acl, readOnly: true }
{{- end -}}
{{- end -}}

{{/* Read-only, because a change to the accounts that mqadmin made there would end with the pod. */}}
{{- define "corestage.configMounts" -}}
- { name: config, mountPath: /etc/corestage, readOnly: true }
{{ include "corestage.aclMount" . }}
{{- include "corestage.tlsMounts" . }}
{{- end -}}

{{- define "corestage.configVolumes" -}}
- name: config
  emptyDir: { medium: Memory, sizeLimit: 1Mi }
- name: chart
  configMap: { name: {{ include "corestage.fullName" . }} }
- name: keys
  secret: { secretName: {{ include "corestage.keysSecret" .root | quote }}, defaultMode: 288 }
{{- with .root.Values.acl.existingSecret }}
{{- if not $.root.Values.acl.enabled }}{{ fail "acl.existingSecret needs acl.enabled" }}{{ end }}
- name: acl
  secret: { secretName: {{ quote . }}, defaultMode: 288 }
{{- end }}
{{- include "corestage.tlsVolumes" .root }}
{{- end -}}

{{/* A container that runs `command` between the store and a backup. Takes `step`, its name, and `restores` too. */}}
{{- define "corestage.backupStep" -}}
{{- $backup := .root.Values.backup -}}
- name: {{ .step }}
  {{- include "corestage.container" (dict "root" .root "resources" $backup.resources) | nindent 2 }}
  command: {{ concat .command (ternary (list "--instance-metadata") list $backup.instanceMetadata) | toJson }}
  env:
    - name: POD_NAME
      valueFrom: { fieldRef: { fieldPath: metadata.name } }
  {{- with $backup.existingSecret }}
  envFrom:
    - secretRef: { name: {{ quote . }} }
  {{- end }}
  volumeMounts:
    - { name: data, mountPath: /var/lib/corestage, readOnly: {{ not .restores }} }
    - { name: chart, mountPath: /chart, readOnly: true }
    {{- if hasPrefix "/" .target }}
    - { name: backup, mountPath: /backup }
    {{- end }}
    {{- include "corestage.configMounts" .root | nindent 4 }}
{{- end -}}

{{- define "corestage.backupVolume" -}}
{{- if hasPrefix "/" .target -}}
- name: backup
  persistentVolumeClaim:
    claimName: {{ required "a backup under /backup needs backup.existingClaim" .root.Values.backup.existingClaim | quote }}
{{- end -}}
{{- end -}}
