groups:
  - name: retinue
    rules:
      - alert: RetinueNoWorker
        expr: absent(up{job="retinue"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker answers. Sessions keep their state, and wait for one.

      - alert: RetinueDefinitionsInvalid
        expr: max by (task_queue) (retinue_definitions_invalid) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The agents file of {{ $labels.task_queue }} is invalid, so calls that need a permission are refused. Run `retinue check`.

      - alert: RetinueWorkflowTasksFailing
        expr: sum by (task_queue) (increase(temporal_workflow_task_execution_failed_total[15m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Workflows on {{ $labels.task_queue }} cannot advance. The workers' logs give the cause, such as a missing encryption key.

      - alert: RetinueTurnsFailing
        expr: >-
          sum by (agent) (rate(retinue_turns_total{status=~"error|over_budget"}[10m]))
          / sum by (agent) (rate(retinue_turns_total[10m])) > 0.1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the turns of {{ $labels.agent }} fail. Run `retinue status` on a session from the logs."

      - alert: RetinueUnknownOutcome
        expr: sum by (agent) (increase(retinue_unknown_outcomes_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A write by {{ $labels.agent }} may or may not have taken effect. Check it, then run `retinue resolve`.

      - alert: RetinueDenials
        expr: sum by (agent) (increase(retinue_denials_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} keeps trying calls beyond its chain's authority. Read the audit of a session from the logs."

      - alert: RetinueApprovalsExpired
        expr: sum by (agent) (increase(retinue_requests_closed_total{kind="approval", status="expired"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Nobody decided a request of {{ $labels.agent }} in time. See who reads `retinue inbox`.

      - alert: RetinueSpending
        expr: sum(increase(retinue_cost_dollars_total[1h])) > 20
        labels: {severity: warning}
        annotations:
          summary: Models cost {{ $value | printf "%.2f" }} US dollars in the last hour.

      - alert: RetinueBacklog
        expr: >-
          histogram_quantile(0.95, sum by (le, task_queue)
          (rate(temporal_activity_schedule_to_start_latency_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Activities on {{ $labels.task_queue }} wait {{ $value | humanizeDuration }} for a worker. Add workers.
