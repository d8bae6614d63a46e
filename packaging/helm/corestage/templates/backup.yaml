{{- $backup := .Values.backup }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-backup
  labels: {{- include "corestage.releaseLabels" . | nindent 4 }}
  annotations: {{ toJson $backup.serviceAccountAnnotations }}
automountServiceAccountToken: false
{{- if $backup.enabled }}
{{- range include "corestage.brokers" . | fromJsonArray }}
{{- $set := set (set (deepCopy .) "component" "backup") "root" $ }}
{{- $name := include "corestage.fullName" $set }}
{{- $pod := printf "%s-%d" $name (min $backup.member (sub .members 1)) }}
{{- $target := printf "%s/%s" (required "backup.enabled needs backup.target" $backup.target | trimSuffix "/") .name }}
{{- $copy := list "corestage" "backup" "-c" "/etc/corestage/broker.conf" "--to" $target }}
{{- /* It asks this host whether the member has caught up. */}}
{{- $copy = concat $copy (list "--set" (printf "metricsPromExporterHost=%s.%s" $pod (include "corestage.podDomain" $set))) }}
{{- with $backup.bytesPerSecond }}{{ $copy = concat $copy (list "--rate" (int64 . | toString)) }}{{ end }}
{{- $prune := list "corestage" "backup" "prune" "--from" $target "--keep" (int64 $backup.keep | toString) }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}-backup
  labels: {{- include "corestage.labels" $set | nindent 4 }}
spec:
  schedule: {{ quote $backup.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: {{ int64 $backup.deadlineSeconds }}
      template:
        metadata:
          labels: {{- include "corestage.labels" $set | nindent 12 }}
          {{- with .podAnnotations }}
          annotations: {{ toJson . }}
          {{- end }}
        spec:
          {{- include "corestage.pod" $set | nindent 10 }}
          restartPolicy: Never
          serviceAccountName: {{ $.Release.Name }}-backup
          # Only pods on one node can share the volume.
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: { statefulset.kubernetes.io/pod-name: {{ $pod }} }
          # In this order, so that nothing is pruned after a backup that failed.
          initContainers:
            {{- include "corestage.prepare" (dict "root" $ "resources" $backup.resources "pod" $pod) | nindent 12 }}
            {{- include "corestage.backupStep" (dict "root" $ "step" "backup" "target" $target "command" $copy) | nindent 12 }}
          containers:
            {{- include "corestage.backupStep" (dict "root" $ "step" "prune" "target" $target "command" $prune) | nindent 12 }}
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: data-{{ $pod }} }
            {{- include "corestage.configVolumes" $set | nindent 12 }}
            {{- include "corestage.backupVolume" (dict "root" $ "target" $target) | nindent 12 }}
{{- end }}
{{- end }}
