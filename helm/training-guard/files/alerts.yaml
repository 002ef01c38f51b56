# Prometheus alert rules for a coordinator that is scraped as the job `training-guard`.
# The chart rewrites that job's name and the runbook's address, so keep both spelt as they are.
groups:
  - name: training-guard
    rules:
      - alert: GuardRunHalted
        expr: guard_run_state{job="training-guard", state="halted"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has halted"
          description: No remedy was left. The run stays down until someone mends the cause.
          runbook_url: docs/runbook.md#guardrunhalted

      - alert: GuardRunFailed
        expr: guard_run_state{job="training-guard", state="failed"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has failed"
          description: The training script raised an error that the guard does not handle.
          runbook_url: docs/runbook.md#guardrunfailed

      - alert: GuardRunLost
        expr: guard_run_state{job="training-guard", state="lost"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} has gone silent"
          description: The job left no outcome. It was killed, or it cannot reach the coordinator.
          runbook_url: docs/runbook.md#guardrunlost

      - alert: GuardAgentLost
        expr: |
          guard_agents_expected{job="training-guard"} - guard_agents_live{job="training-guard"} > 0
          and ignoring (state) guard_run_state{job="training-guard", state="running"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has silent ranks: {{ $value }}"
          description: Some ranks send no heartbeat, while the rest of the job does.
          runbook_url: docs/runbook.md#guardagentlost

      # Counted from the start of the attempt too, which covers a run with no step yet and one just resumed.
      - alert: GuardRunStalled
        expr: |
          (
            time() - guard_run_start_timestamp_seconds{job="training-guard"} > 15 * 60
            unless time() - guard_last_step_timestamp_seconds{job="training-guard"} <= 15 * 60
          )
          and ignoring (state) guard_run_state{job="training-guard", state=~"running|restarting"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has made no step for 20 minutes"
          description: The job is alive and holds its devices, but does not train.
          runbook_url: docs/runbook.md#guardrunstalled

      # Not increase(), which extrapolates and can make three out of a young run's two.
      - alert: GuardRepeatedRollbacks
        expr: |
          guard_actions_total{job="training-guard", action="rollback"}
          - min_over_time(guard_actions_total{job="training-guard", action="rollback"}[1h]) >= 3
          and ignoring (state, action) guard_run_state{job="training-guard", state=~"running|restarting"} == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} was rolled back {{ $value }} times in an hour"
          description: The remedies are not holding, and the run may halt when their budget is spent.
          runbook_url: docs/runbook.md#guardrepeatedrollbacks

      - alert: GuardNoRecentHealthyCheckpoint
        expr: |
          (
            time() - guard_run_start_timestamp_seconds{job="training-guard"} > 2 * 3600
            unless time() - guard_healthy_checkpoint_timestamp_seconds{job="training-guard"} <= 2 * 3600
          )
          and ignoring (state) guard_run_state{job="training-guard", state="running"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} has no healthy checkpoint from the last 2 hours"
          description: A fault now could cost all the training since then.
          runbook_url: docs/runbook.md#guardnorecenthealthycheckpoint

      # Both sides have the same labels, so a pod that vanishes and comes back broken is one outage.
      - alert: GuardCoordinatorDown
        expr: max by (job) (up{job="training-guard"}) == 0 or absent(up{job="training-guard"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The coordinator {{ $labels.job }} is down"
          description: Jobs train on, but one that needs a decision halts, and no other alert can fire.
          runbook_url: docs/runbook.md#guardcoordinatordown

      - alert: GuardJournalNotWritable
        expr: guard_journal_writable{job="training-guard"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The coordinator {{ $labels.job }} cannot write its journal"
          description: It decides nothing that it cannot record, so a job that needs a decision halts.
          runbook_url: docs/runbook.md#guardjournalnotwritable
