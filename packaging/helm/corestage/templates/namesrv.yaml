{{- $set := set (merge (dict "name" "namesrv" "component" "namesrv") .Values.nameServer) "root" . }}
{{- $name := include "corestage.fullName" $set }}
{{- $fixed := dict
  "listenPort" 9876
  "metricsPromExporterHost" .Values.monitorAddress
  "metricsPromExporterPort" 5557
  "kvConfigPath" "/var/lib/corestage/namesrv/kvConfig.json"
}}
{{- $conf := include "corestage.properties" (dict "fixed" $fixed "config" $set.config "reserved" (list "metricsExporterType")) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "corestage.labels" $set | nindent 4 }}
data:
  namesrv.conf: | {{- $conf | nindent 4 }}
---
{{ include "corestage.headlessService" $set }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "corestage.labels" $set | nindent 4 }}
  annotations: {{ toJson $set.service.annotations }}
spec:
  type: {{ $set.service.type }}
  selector: {{- include "corestage.labels" $set | nindent 4 }}
  ports:
    - { name: remoting, port: 9876, targetPort: remoting }
---
{{ include "corestage.disruptionBudget" $set }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "corestage.labels" $set | nindent 4 }}
spec:
  replicas: {{ $set.replicas }}
  serviceName: {{ $name }}-pods
  podManagementPolicy: Parallel
  # A name server is ready before the brokers have found its new address and registered.
  minReadySeconds: {{ $set.minReadySeconds }}
  selector:
    matchLabels: {{- include "corestage.labels" $set | nindent 6 }}
  template:
    metadata:
      labels: {{- include "corestage.labels" $set | nindent 8 }}
      annotations:
        corestage/config: {{ print $conf (include "corestage.tlsProperties" .) | sha256sum | quote }}
        {{- with $set.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "corestage.pod" $set | nindent 6 }}
      {{- include "corestage.antiAffinity" $set | nindent 6 }}
      containers:
        - name: namesrv
          {{- include "corestage.container" $set | nindent 10 }}
          args: [namesrv, -c, /etc/corestage/namesrv.conf]
          ports:
            - { name: remoting, containerPort: 9876 }
            - { name: monitor, containerPort: 5557 }
          {{- include "corestage.probes" . | nindent 10 }}
          volumeMounts:
            - { name: data, mountPath: /var/lib/corestage }
            - { name: config, mountPath: /etc/corestage, readOnly: true }
            {{- include "corestage.tlsMounts" . | nindent 12 }}
      volumes:
        - name: config
          configMap: { name: {{ $name }} }
        {{- include "corestage.tlsVolumes" . | nindent 8 }}
  {{- include "corestage.claim" $set | nindent 2 }}
