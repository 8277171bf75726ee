{{- /*
Helm never upgrades what is in crds/, so these are a template. Their annotation keeps them through an uninstall, which
would otherwise delete every namespace's Tenants.
*/}}
{{- if .Values.provider.enabled }}
{{ .Files.Get "files/crds.yaml" }}
{{- end }}
