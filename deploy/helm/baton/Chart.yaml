apiVersion: v2
name: baton
description: Serve a language model with prefill and decode on separate vLLM workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
