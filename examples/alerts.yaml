# Prometheus alert rules for one loramux server. List this file under `rule_files`, and scrape
# /metrics as the job `loramux`, with an admin's key. Every ingress gives the whole fleet's metrics,
# so scrape one address. The thresholds are where to start: set them from your own traffic.
groups:
  - name: loramux
    rules:
      - alert: LoramuxDown
        expr: up{job="loramux"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The ingress or the router does not answer

      - alert: LoramuxNoReplica
        expr: loramux_queued_sequences unless on (job, instance) loramux_engine_sequences
        for: 5m
        labels: {severity: page}
        annotations:
          summary: No engine replica is running

      - alert: LoramuxReplicaStalled
        expr: >-
          loramux_engine_sequences{state="running"} > 0
          and on (job, instance, replica) increase(loramux_engine_steps_total[1m]) == 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.replica }} has sequences, and has ended no step for a minute"

      - alert: LoramuxSlowFirstTokens
        expr: >-
          histogram_quantile(0.95,
          sum by (le) (rate(loramux_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for its first token. The request log says where

      - alert: LoramuxFailovers
        expr: increase(loramux_failovers_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A replica has died under running requests

      - alert: LoramuxPoolTooSmall
        expr: rate(loramux_engine_preemptions_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} keeps recomputing sequences for lack of pages"

      - alert: LoramuxSplitSideFailing
        expr: >-
          sum by (tenant, split, side) (rate(loramux_split_requests_total{outcome="error"}[5m]))
          / sum by (tenant, split, side) (rate(loramux_split_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests fail on the side {{ $labels.side }} of {{ $labels.split }}"
