# promtool test rules deploy/prometheus/alerts.test.yaml
# Each case has a run named `bad`, which must alert, beside look-alikes that must not. Time starts at 0.
rule_files: [../../helm/training-guard/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a halt alerts at once and until the run is resumed, and an operator's stop does not
    interval: 1m
    input_series:
      - {series: 'guard_run_state{job="training-guard", run="bad", state="halted"}', values: 0 0 1 1 0}
      - {series: 'guard_run_state{job="training-guard", run="stopped", state="halted"}', values: 0x4}
      - {series: 'guard_run_state{job="training-guard", run="stopped", state="stopped"}', values: 1x4}
      - {series: 'guard_run_state{job="another-release", run="theirs", state="halted"}', values: 1x4}
    alert_rule_test:
      - {alertname: GuardRunHalted, eval_time: 1m}
      - alertname: GuardRunHalted
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: training-guard, run: bad, state: halted, severity: critical}
            exp_annotations:
              summary: bad has halted
              description: No remedy was left. The run stays down until someone mends the cause.
              runbook_url: docs/runbook.md#guardrunhalted
      - {alertname: GuardRunHalted, eval_time: 4m}

  - name: an error in the script alerts
    interval: 1m
    input_series:
      - {series: 'guard_run_state{job="training-guard", run="bad", state="failed"}', values: 0 1}
    alert_rule_test:
      - {alertname: GuardRunFailed, eval_time: 0m}
      - alertname: GuardRunFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: training-guard, run: bad, state: failed, severity: critical}
            exp_annotations:
              summary: bad has failed
              description: The training script raised an error that the guard does not handle.
              runbook_url: docs/runbook.md#guardrunfailed

  - name: a job that stays silent alerts, and one that reconnects does not
    interval: 1m
    input_series:
      - {series: 'guard_run_state{job="training-guard", run="bad", state="lost"}', values: 0 1 1 1}
      - {series: 'guard_run_state{job="training-guard", run="blip", state="lost"}', values: 0 1 0 1}
    alert_rule_test:
      - alertname: GuardRunLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: training-guard, run: bad, state: lost, severity: critical}
            exp_annotations:
              summary: bad has gone silent
              description: The job left no outcome. It was killed, or it cannot reach the coordinator.
              runbook_url: docs/runbook.md#guardrunlost

  - name: silent ranks alert, but not while they start or after the run has ended
    interval: 1m
    input_series:
      - {series: 'guard_agents_expected{job="training-guard", run="bad"}', values: 8x3}
      - {series: 'guard_agents_live{job="training-guard", run="bad"}', values: 8 6 6 6}
      - {series: 'guard_run_state{job="training-guard", run="bad", state="running"}', values: 1x3}
      - {series: 'guard_agents_expected{job="training-guard", run="starting"}', values: 8x3}
      - {series: 'guard_agents_live{job="training-guard", run="starting"}', values: _ _ 1 5}
      - {series: 'guard_run_state{job="training-guard", run="starting", state="running"}', values: 1x3}
      - {series: 'guard_agents_expected{job="training-guard", run="ended"}', values: 8x3}
      - {series: 'guard_agents_live{job="training-guard", run="ended"}', values: 0x3}
      - {series: 'guard_run_state{job="training-guard", run="ended", state="running"}', values: 0x3}
    alert_rule_test:
      - alertname: GuardAgentLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: training-guard, run: bad, severity: warning}
            exp_annotations:
              summary: "bad has silent ranks: 2"
              description: Some ranks send no heartbeat, while the rest of the job does.
              runbook_url: docs/runbook.md#guardagentlost

  - name: a run that stops stepping or never steps alerts, and one just resumed or ended does not
    interval: 1m
    input_series:
      - {series: 'guard_run_start_timestamp_seconds{job="training-guard", run="bad"}', values: 0x30}
      - {series: 'guard_last_step_timestamp_seconds{job="training-guard", run="bad"}', values: 0+60x5 300x25}
      - {series: 'guard_run_state{job="training-guard", run="bad", state="running"}', values: 1x30}
      - {series: 'guard_run_start_timestamp_seconds{job="training-guard", run="never"}', values: 0x30}
      - {series: 'guard_run_state{job="training-guard", run="never", state="running"}', values: 1x30}
      - {series: 'guard_run_start_timestamp_seconds{job="training-guard", run="well"}', values: 0x30}
      - {series: 'guard_last_step_timestamp_seconds{job="training-guard", run="well"}', values: 0+60x30}
      - {series: 'guard_run_state{job="training-guard", run="well", state="running"}', values: 1x30}
      - {series: 'guard_run_start_timestamp_seconds{job="training-guard", run="resumed"}', values: 0x18 1140x12}
      - {series: 'guard_last_step_timestamp_seconds{job="training-guard", run="resumed"}', values: 0x30}
      - {series: 'guard_run_state{job="training-guard", run="resumed", state="running"}', values: 0x18 1x12}
      - {series: 'guard_run_start_timestamp_seconds{job="training-guard", run="ended"}', values: 0x30}
      - {series: 'guard_run_state{job="training-guard", run="ended", state="running"}', values: 0x30}
    alert_rule_test:
      - {alertname: GuardRunStalled, eval_time: 20m}
      - alertname: GuardRunStalled
        eval_time: 26m
        exp_alerts:
          - exp_labels: {job: training-guard, run: bad, severity: warning}
            exp_annotations:
              summary: bad has made no step for 20 minutes
              description: The job is alive and holds its devices, but does not train.
              runbook_url: docs/runbook.md#guardrunstalled
          - exp_labels: {job: training-guard, run: never, severity: warning}
            exp_annotations:
              summary: never has made no step for 20 minutes
              description: The job is alive and holds its devices, but does not train.
              runbook_url: docs/runbook.md#guardrunstalled

  - name: three rollbacks in an hour alert, and two, or old ones, do not
    interval: 1m
    input_series:
      - {series: 'guard_actions_total{job="training-guard", run="bad", action="rollback"}', values: 0 1 2 3x70}
      - {series: 'guard_run_state{job="training-guard", run="bad", state="running"}', values: 1x70}
      - {series: 'guard_actions_total{job="training-guard", run="young", action="rollback"}', values: _ _ 0 2x70}
      - {series: 'guard_run_state{job="training-guard", run="young", state="running"}', values: 1x70}
      - {series: 'guard_actions_total{job="training-guard", run="old", action="rollback"}', values: 9x70}
      - {series: 'guard_run_state{job="training-guard", run="old", state="running"}', values: 1x70}
    alert_rule_test:
      - alertname: GuardRepeatedRollbacks
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: training-guard, run: bad, action: rollback, severity: warning}
            exp_annotations:
              summary: bad was rolled back 3 times in an hour
              description: The remedies are not holding, and the run may halt when their budget is spent.
              runbook_url: docs/runbook.md#guardrepeatedrollbacks
      - {alertname: GuardRepeatedRollbacks, eval_time: 65m}

  - name: an old healthy checkpoint, or none at all, alerts
    interval: 1m
    input_series:
      - {series: 'guard_run_start_timestamp_seconds{job="training-guard", run="bad"}', values: 0x140}
      - {series: 'guard_healthy_checkpoint_timestamp_seconds{job="training-guard", run="bad"}', values: 600x140}
      - {series: 'guard_run_state{job="training-guard", run="bad", state="running"}', values: 1x140}
      - {series: 'guard_run_start_timestamp_seconds{job="training-guard", run="never"}', values: 0x140}
      - {series: 'guard_run_state{job="training-guard", run="never", state="running"}', values: 1x140}
      - {series: 'guard_run_start_timestamp_seconds{job="training-guard", run="well"}', values: 0x140}
      - {series: 'guard_healthy_checkpoint_timestamp_seconds{job="training-guard", run="well"}', values: 0+50x140}
      - {series: 'guard_run_state{job="training-guard", run="well", state="running"}', values: 1x140}
    alert_rule_test:
      - {alertname: GuardNoRecentHealthyCheckpoint, eval_time: 2h}
      - alertname: GuardNoRecentHealthyCheckpoint
        eval_time: 140m
        exp_alerts:
          - exp_labels: {job: training-guard, run: bad, severity: warning}
            exp_annotations:
              summary: bad has no healthy checkpoint from the last 2 hours
              description: A fault now could cost all the training since then.
              runbook_url: docs/runbook.md#guardnorecenthealthycheckpoint
          - exp_labels: {job: training-guard, run: never, severity: warning}
            exp_annotations:
              summary: never has no healthy checkpoint from the last 2 hours
              description: A fault now could cost all the training since then.
              runbook_url: docs/runbook.md#guardnorecenthealthycheckpoint

  - name: a coordinator that fails and then vanishes is one outage, and a quick restart is none
    interval: 1m
    input_series:
      - {series: 'up{job="training-guard", instance="first"}', values: 1 0 1 0 stale}
      - {series: 'up{job="training-guard", instance="second"}', values: _ _ _ _ _ _ 1}
    alert_rule_test:
      - {alertname: GuardCoordinatorDown, eval_time: 3m}
      - alertname: GuardCoordinatorDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: training-guard, severity: critical}
            exp_annotations:
              summary: The coordinator training-guard is down
              description: Jobs train on, but one that needs a decision halts, and no other alert can fire.
              runbook_url: docs/runbook.md#guardcoordinatordown
      - {alertname: GuardCoordinatorDown, eval_time: 6m}

  - name: a journal that stays unwritable alerts
    interval: 1m
    input_series:
      - {series: 'guard_journal_writable{job="training-guard"}', values: 1 0 0}
    alert_rule_test:
      - {alertname: GuardJournalNotWritable, eval_time: 1m}
      - alertname: GuardJournalNotWritable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: training-guard, severity: critical}
            exp_annotations:
              summary: The coordinator training-guard cannot write its journal
              description: It decides nothing that it cannot record, so a job that needs a decision halts.
              runbook_url: docs/runbook.md#guardjournalnotwritable
