{{- $name := printf "%s-generated" (include "baton.name" .) }}
{{- with $keys := include "baton.generatedKeys" . | fromYamlArray }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
{{- /* A list is never empty where Helm can see the cluster, even if it has no items. */}}
{{- if lookup "v1" "ServiceAccount" $.Release.Namespace "" }}
{{- $kept := (lookup "v1" "Secret" $.Release.Namespace $name).data | default dict }}
data:
  {{- range $keys }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 32 | b64enc) | quote }}
  {{- end }}
{{- else }}
# Manifests from `helm template` are committed and applied again, so they hold no secret. The Job fills this in once.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}}
---
{{- $pod := include "baton.generatorPod" (list $ $name $keys) }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job's pod cannot change, so another pod makes another Job.
  name: {{ $name }}-{{ sha256sum $pod | trunc 8 }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
spec:
  template:
    {{- $pod | nindent 4 }}
{{- end }}
{{- end }}

{{- /* It may run wherever a router may. Takes the root context, the Secret's name and its keys. */}}
{{- define "baton.generatorPod" -}}
{{- $root := first . -}}
{{- $router := dict "component" "router" "labels" dict "values" $root.Values.router -}}
{{- $spec := include "baton.podSpec" (list $root $router) | fromYaml -}}
metadata:
  labels:
    {{- include "baton.selector" $root | nindent 4 }}
    app.kubernetes.io/component: secret-generator
spec:
  {{- pick $spec "imagePullSecrets" "securityContext" "nodeSelector" "tolerations" | toYaml | nindent 2 }}
  serviceAccountName: {{ index . 1 }}
  restartPolicy: OnFailure
  containers:
    - name: generate
      image: {{ include "baton.image" $root }}
      imagePullPolicy: {{ $root.Values.image.pullPolicy }}
      command:
        - python3
        - -c
        - |
          {{- $root.Files.Get "files/fill_secret.py" | trim | nindent 10 }}
      args: {{ concat (list "/var/run/secrets/kubernetes.io/serviceaccount" (index . 1)) (last .) | toJson }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      securityContext:
        {{- include "baton.containerSecurity" $root | nindent 8 }}
{{- end -}}
