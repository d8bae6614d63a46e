{{- range include "corestage.brokers" . | fromJsonArray }}
{{- $set := set (set (deepCopy .) "component" "broker") "root" $ }}
{{- $name := include "corestage.fullName" $set }}
{{- $isGroup := gt (int .members) 1 }}
{{- $conf := include "corestage.brokerConf" $set }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "corestage.labels" $set | nindent 4 }}
data:
  broker.conf: | {{- $conf | nindent 4 }}
  prepare: | {{- $.Files.Get "files/prepare" | nindent 4 }}
  restore: | {{- $.Files.Get "files/restore" | nindent 4 }}
---
{{ include "corestage.headlessService" $set }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "corestage.labels" $set | nindent 4 }}
  annotations: {{ toJson .service.annotations }}
spec:
  type: {{ .service.type }}
  # A lone broker with a full disk is not ready, and its consumers must still reach it.
  publishNotReadyAddresses: {{ not $isGroup }}
  selector: {{- include "corestage.labels" $set | nindent 4 }}
  ports:
    - { name: remoting, port: 10911, targetPort: remoting }
    - { name: vip, port: 10909, targetPort: vip }
    # A mesh must not deal the calls of one connection out among the members.
    - { name: tcp-grpc, port: 8081, targetPort: grpc }
{{- if $isGroup }}
---
{{ include "corestage.disruptionBudget" $set }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "corestage.labels" $set | nindent 4 }}
spec:
  replicas: {{ .members }}
  serviceName: {{ $name }}-pods
  # No founder of a group is ready until all have started. A rollout still takes one pod at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "corestage.labels" $set | nindent 6 }}
  template:
    metadata:
      labels: {{- include "corestage.labels" $set | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: broker
        corestage/config: {{ print $conf (include "corestage.tlsProperties" $) | sha256sum | quote }}
        {{- with .podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "corestage.pod" $set | nindent 6 }}
      {{- include "corestage.antiAffinity" $set | nindent 6 }}
      # A member forwards its clients for 35 s before it closes their connections and syncs its logs.
      terminationGracePeriodSeconds: 130
      {{- if .restoreFrom }}
      serviceAccountName: {{ $.Release.Name }}-backup
      {{- end }}
      initContainers:
        {{- include "corestage.prepare" (dict "root" $ "resources" .resources "pod" "$(POD_NAME)") | nindent 8 }}
        {{- with .restoreFrom }}
        {{- $command := list "sh" "/chart/restore" "$(POD_NAME)" "--from" . "-c" "/etc/corestage/broker.conf" }}
        {{- include "corestage.backupStep" (dict "root" $ "step" "restore" "restores" true "target" . "command" $command) | nindent 8 }}
        {{- end }}
      containers:
        - name: broker
          {{- include "corestage.container" (dict "root" $ "resources" .resources "seccompProfile" $.Values.seccompProfile) | nindent 10 }}
          args: [broker, -c, /etc/corestage/broker.conf]
          # For the commands, under `kubectl exec`.
          env:
            - { name: NAMESRV_ADDR, value: {{ include "corestage.namesrvAddr" $ | quote }} }
            - { name: ROCKETMQ_HOME, value: /etc/corestage }
            {{- if $.Values.tls.existingSecret }}
            - { name: JAVA_OPT, value: -Dtls.enable=true }
            {{- end }}
          ports:
            - { name: remoting, containerPort: 10911 }
            - { name: vip, containerPort: 10909 }
            - { name: grpc, containerPort: 8081 }
            - { name: monitor, containerPort: 5557 }
            {{- if $isGroup }}
            - { name: raft, containerPort: 40911 }
            {{- end }}
          {{- include "corestage.probes" $ | nindent 10 }}
          volumeMounts:
            - { name: data, mountPath: /var/lib/corestage }
            {{- include "corestage.configMounts" $ | nindent 12 }}
      volumes:
        {{- include "corestage.configVolumes" $set | nindent 8 }}
        {{- include "corestage.backupVolume" (dict "root" $ "target" .restoreFrom) | nindent 8 }}
  {{- include "corestage.claim" $set | nindent 2 }}
{{- end }}
