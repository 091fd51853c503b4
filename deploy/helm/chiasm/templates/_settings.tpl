{{/*
A service's CHIASM_* variables, without their prefix, as YAML. Takes the root context and a role.
The byte budgets are shares of the memory limit, by the formulas in docs/memory.md.
*/}}
{{- define "chiasm.settings" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $values := $root.Values }}
{{- $pool := get $values $role }}
{{- $withEncoder := and $pool.withEncoder (not $values.model.textOnly) }}
{{- $memory := sub (include "chiasm.mebibytes" $pool.memory) (include "chiasm.mebibytes" $pool.sharedMemory) }}
{{- $cpus := include "chiasm.wholeCpus" $pool.cpu | int }}
{{- $least := get (dict "gateway" 900 "preprocessor" (mul 900 $cpus) "encoder" 1900 "decoder" 2900 "prefill" 2900) $role }}
{{- /* A gateway has each model's tokenizer. Counted in fours, so that few changes restart it. */}}
{{- $numModels := $values.models | default list | len }}
{{- $tokenizers := max 0 (mul 200 (sub (mul 4 (div (add $numModels 3) 4)) 1)) }}
{{- if lt $memory (add $least $tokenizers) }}
{{- fail (printf "%s.memory must be at least %dMi more than its sharedMemory." $role (add $least $tokenizers)) }}
{{- end }}
{{- $memory = sub $memory $tokenizers }}
{{- /* Tenants and models may take a quarter more than a budget, so the budgets are then that much smaller. */}}
{{- $usable := ternary $memory (div (mul $memory 4) 5) (empty (or $numModels (include "chiasm.tenantsSecret" $root))) }}
HOST: "::"
PROBE_PORT: "{{ include "chiasm.probePort" . }}"
{{- if include "chiasm.peerSecret" $root }}
PEER_TLS_DIR: /etc/chiasm/peers
{{- if (($values.tls).peerIssuer).name }}
PEER_TLS_NAME: {{ include "chiasm.name" $root }}.{{ $root.Release.Namespace }}
{{- end }}
{{- end }}
{{- if has $role (list "gateway" "preprocessor") }}
MODEL_FROM_PEERS: "true"
{{- end }}
{{- if $numModels }}
MODELS: /etc/chiasm/models/models.yaml
{{- else }}
MODEL: {{ $values.model.name | quote }}
{{- if not (include "chiasm.commitConfigMap" $root) }}
REVISION: {{ $values.model.revision | quote }}
{{- end }}
{{- if has $role (list "gateway" "decoder" "prefill") }}
SERVED_MODEL_NAME: {{ join "," $values.model.servedNames | quote }}
{{- end }}
{{- if ne ($values.model.encoderImpl | default "auto") "auto" }}
ENCODER_IMPL: {{ $values.model.encoderImpl }}
{{- end }}
{{- if and $values.model.mmProcessorKwargs (ne $role "preprocessor") }}
MM_PROCESSOR_KWARGS: {{ toJson $values.model.mmProcessorKwargs | quote }}
{{- end }}
{{- if has $role (list "gateway" "decoder" "prefill") }}
REASONING_PARSER: {{ $values.model.reasoningParser | quote }}
{{- end }}
{{- end }}
SHUTDOWN_TIMEOUT: "{{ int $values.shutdownSeconds }}"
OTLP_TRACES_ENDPOINT: {{ $values.otlpTracesEndpoint | quote }}

{{- if eq $role "gateway" }}
{{- $held := div (sub $usable 400) 4 }}
{{- if include "chiasm.tenantsSecret" $root }}
TENANTS: /etc/chiasm/tenants/{{ $values.tenantsSecret.key | default "tenants.yaml" }}
{{- end }}
{{- if include "chiasm.gatewaySecret" $root }}
SSL_CERTFILE: /etc/chiasm/https/tls.crt
SSL_KEYFILE: /etc/chiasm/https/tls.key
{{- end }}
{{- if not $numModels }}
{{- if not $values.model.textOnly }}
PREPROCESSOR_PEERS: {{ include "chiasm.peers" (list $root "preprocessor") }}
{{- end }}
DECODER_PEERS: {{ include "chiasm.peers" (list $root "decoder") }}
{{- if ($values.prefill).enabled }}
PREFILLER_PEERS: {{ include "chiasm.peers" (list $root "prefill") }}
{{- end }}
{{- end }}
{{- $storage := $values.storage | default dict }}
{{- if ne (empty ($storage.databaseUrlSecret).name) (empty $storage.objectStoreUrl) }}
{{- fail "Set both storage.databaseUrlSecret and storage.objectStoreUrl, or neither." }}
{{- end }}
{{- if regexMatch "--data.dir" (join " " $pool.extraArgs) }}
{{- fail "With --data-dir, each gateway would have files of its own. Set the values under storage." }}
{{- end }}
OBJECT_STORE_URL: {{ $storage.objectStoreUrl | quote }}
MAX_HELD_BYTES: {{ $held }}MiB
MAX_BODY_BYTES: {{ min 128 $held }}MiB
{{- else if include "chiasm.ownRedis" $root }}
{{- /* With the user named, a Redis that has yet to get its password lets us in as well. */}}
REDIS_URL: redis://default@{{ include "chiasm.name" $root }}-redis:6379
{{- else if not $values.redis.externalUrlSecret.name }}
REDIS_URL: {{ $values.redis.externalUrl | quote }}
{{- end }}

{{- if eq $role "preprocessor" }}
ENCODER_PEERS: {{ include "chiasm.peers" (list $root "encoder") }}
DECODE_WORKERS: "{{ $cpus }}"
MAX_MEDIA_BYTES: {{ div $usable 8 }}MiB
MAX_PIXEL_BYTES: {{ div $usable 5 }}MiB
{{- /* The workers share half. Each needs 250 MiB, and up to 12 bytes for a pixel of its image. */}}
{{- $workers := ternary $cpus (add $cpus (div (add $cpus 3) 4)) (eq $usable $memory) }}
MAX_IMAGE_PIXELS: "{{ max 4000000 (min 100000000 (div (mul (sub (div $memory (mul 2 $workers)) 250) 1048576) 12)) }}"
{{- end }}

{{- if or (eq $role "encoder") $withEncoder }}
MAX_QUEUED_BYTES: {{ min 2048 (div $usable 16) }}MiB
ENCODER_THREADS: "{{ $cpus }}"
{{- if $pool.gpu.count }}
ENCODER_DEVICE: cuda {{- /* so that a missing driver is an error, not a slow encoder */}}
{{- end }}
{{- end }}

{{- if has $role (list "encoder" "decoder" "prefill") }}
DTYPE: {{ $values.model.dtype }}
TRUST_REMOTE_CODE: {{ $values.model.trustRemoteCode | default "" | quote }}
{{- end }}

{{- if has $role (list "decoder" "prefill") }}
{{- if ($values.prefill).enabled }}
ROLE: {{ ternary "decode" "prefill" (eq $role "decoder") }}
{{- end }}
{{- $engineArgs := list }}
{{- range $pool.engineArgs }}
{{- $engineArgs = append $engineArgs (toString . | replace "'" "'\"'\"'" | squote) }}
{{- end }}
{{- $ranks := int ($pool.dataParallel | default 1) }}
{{- $localRanks := max 1 (div $ranks $pool.nodes) }}
{{- if and (gt $ranks 1) (or (mod $ranks $pool.nodes) (mod $pool.gpu.count $localRanks)) }}
{{- fail (printf "%[1]s.dataParallel must be a multiple of %[1]s.nodes, and divide the %[1]s's GPUs." $role) }}
{{- end }}
{{- if gt (int $pool.nodes) 1 }}
{{- if regexMatch "(^| )(-dp|--data.parallel.size)( |=)" (join " " (concat $pool.engineArgs $pool.extraArgs)) }}
{{- fail (printf "With several nodes, set %s.dataParallel in place of --data-parallel-size." $role) }}
{{- end }}
{{- if $withEncoder }}
{{- fail "decoder.withEncoder must be false when decoder.nodes is more than 1." }}
{{- end }}
{{- $engineArgs = append $engineArgs (printf "--nnodes %d" (int $pool.nodes)) }}
{{- $engineArgs = append $engineArgs "--node-rank $(LWS_WORKER_INDEX) --master-addr $(LWS_LEADER_ADDRESS)" }}
{{- end }}
TOOL_CALL_PARSER: {{ $values.model.toolCallParser | quote }}
WITH_ENCODER: "{{ $withEncoder | default false }}"
MAX_EMBEDDING_BYTES: {{ div $memory 8 }}MiB
MAX_MODEL_LEN: "{{ with $values.model.maxModelLen }}{{ int . }}{{ end }}"
DECODER_DEVICE: {{ ternary "cuda" "cpu" (gt (int $pool.gpu.count) 0) }}
{{- if not $pool.gpu.count }}
DECODER_THREADS: "{{ max 1 (div $cpus $localRanks) }}"
{{- else if $values.model.cacheClaim }}
COMPILE_CACHE_DIR: /models/compiled
{{- end }}
TENSOR_PARALLEL_SIZE: "{{ max 1 (div $pool.gpu.count $localRanks) }}"
{{- if gt $ranks 1 }}
DATA_PARALLEL_SIZE: "{{ $ranks }}"
{{- else }}
PIPELINE_PARALLEL_SIZE: "{{ int $pool.nodes }}"
{{- end }}
ENABLE_EXPERT_PARALLEL: "{{ $pool.expertParallel }}"
ENGINE_ARGS: {{ join " " $engineArgs | quote }}
{{- end }}
{{- end }}
