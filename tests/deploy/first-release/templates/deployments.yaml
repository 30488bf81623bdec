{{- range $component, $args := dict
  "router" (list "--model=HuggingFaceTB/SmolLM2-135M-Instruct" "--cluster=serving-baton-eaa39db8")
  "redis" (list "--save" "")
}}
{{- $labels := dict "app.kubernetes.io/name" "baton" "app.kubernetes.io/instance" "baton" "app.kubernetes.io/component" $component }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-{{ $component }}
spec:
  strategy:
    type: {{ eq $component "redis" | ternary "Recreate" "RollingUpdate" }}
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ toJson $labels }}
    spec:
      containers:
        - {name: {{ $component }}, image: {{ $component }}, args: {{ toJson $args }}}
{{- end }}
