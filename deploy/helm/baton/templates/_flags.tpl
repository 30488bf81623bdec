{{/* The last value of a flag, if it is given. Takes the arguments, then the flag's spellings. */}}
{{- define "baton.flagValue" -}}
{{- $spellings := rest . -}}
{{- $value := "" -}}
{{- $previous := "" -}}
{{- range first . -}}
{{- $parts := splitn "=" 2 . -}}
{{- if has (replace "_" "-" $previous) $spellings }}{{ $value = . }}{{ end -}}
{{- if and $parts._1 (has (replace "_" "-" $parts._0) $spellings) }}{{ $value = $parts._1 }}{{ end -}}
{{- $previous = . -}}
{{- end -}}
{{- $value -}}
{{- end -}}

{{/*
What the user has set a flag of a service to, by an argument or by its variable. One from elsewhere is "$(VARIABLE)".
Takes the root context, the group, then the flag's spellings, the long one first.
*/}}
{{- define "baton.setting" -}}
{{- $values := (first .).Values -}}
{{- $group := index . 1 -}}
{{- $variable := index . 2 | trimPrefix "--" | replace "-" "_" | upper | printf "BATON_%s" -}}
{{- $value := "" -}}
{{- range concat $values.env $group.values.env -}}
{{- if eq .name $variable }}{{ $value = hasKey . "valueFrom" | ternary (printf "$(%s)" .name) (.value | default "") }}{{ end -}}
{{- end -}}
{{- $args := concat $group.modelArgs $values.args $group.values.args -}}
{{- include "baton.flagValue" (prepend (slice . 2) $args) | default $value | trim -}}
{{- end -}}

{{/* A size of the schema's form, such as 1.5Gi or 500M, in whole Mi. */}}
{{- define "baton.mebibytes" -}}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $number := regexFind "^[0-9.]+" . -}}
{{- divf (mulf $number (get $units (trimPrefix $number .))) 1048576 | ceil | int -}}
{{- end -}}
