apiVersion: v2
name: chiasm
description: Vision-language models as separate preprocessor, encoder and decoder services.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # for the preStop sleep action
