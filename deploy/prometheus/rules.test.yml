# promtool test rules deploy/prometheus/rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m
# Left to itself, promtool runs the groups in a random order, and an alert may see the last minute's records.
group_eval_order: [comeagain.records, comeagain.baselines, comeagain.alerts]

tests:
  - name: a rise in flags alerts, but not a steady high rate or a handful of answers
    interval: 1m
    input_series:
      - {series: 'comeagain_verdicts_total{model="worse", outcome="flagged"}', values: "0+2x180 365+5x90"}
      - {series: 'comeagain_verdicts_total{model="worse", outcome="clear"}', values: "0+8x180 1445+5x90"}
      - {series: 'comeagain_verdicts_total{model="worse", outcome="unscored"}', values: "0+50x271"}
      - {series: 'comeagain_verdicts_total{model="steady", outcome="flagged"}', values: "0+6x271"}
      - {series: 'comeagain_verdicts_total{model="steady", outcome="clear"}', values: "0+4x271"}
      - {series: 'comeagain_verdicts_total{model="quiet", outcome="flagged"}', values: "0+0x180 1+1x90"}
      - {series: 'comeagain_verdicts_total{model="quiet", outcome="clear"}', values: "0+1x180 180+0x90"}
    alert_rule_test:
      - {eval_time: 3h, alertname: ComeAgainHallucinationRateUp}
      - eval_time: 4h10m
        alertname: ComeAgainHallucinationRateUp
        exp_alerts:
          - exp_labels: {model: worse, severity: warning}
            exp_annotations:
              summary: 50% of the answers of worse were flagged in the last hour.
              description: That is over 10 points more than the day before. Look for a new model, prompt or kind of question.

  - name: scores that fall are drift too
    interval: 1m
    input_series:
      - {series: 'comeagain_hallucination_score_count{model="moved"}', values: "0+10x271"}
      - {series: 'comeagain_hallucination_score_sum{model="moved"}', values: "0+5x180 901+1x90"}
      - {series: 'comeagain_hallucination_score_count{model="steady"}', values: "0+10x271"}
      - {series: 'comeagain_hallucination_score_sum{model="steady"}', values: "0+5x271"}
    alert_rule_test:
      - {eval_time: 3h, alertname: ComeAgainScoreDrift}
      - eval_time: 4h
        alertname: ComeAgainScoreDrift
        exp_alerts:
          - exp_labels: {model: moved, severity: warning}
            exp_annotations:
              summary: The mean score of moved has moved by 0.40 since the day before.
              description: The detector may no longer fit. Run `comeagain doctor`, then `comeagain calibrate`.

  - name: answers that could not be checked alert, and those with nothing to check do not
    interval: 1m
    input_series:
      - {series: 'comeagain_verdicts_total{model="blind", outcome="clear"}', values: "0+8x20"}
      - {series: 'comeagain_verdicts_total{model="blind", outcome="unscored"}', values: "0+2x20"}
      - {series: 'comeagain_unscored_total{model="blind", reason="no_logprobs"}', values: "0+2x20"}
      - {series: 'comeagain_verdicts_total{model="agent", outcome="unscored"}', values: "0+9x20"}
      - {series: 'comeagain_unscored_total{model="agent", reason="tool_call"}', values: "0+9x20"}
    alert_rule_test:
      - eval_time: 15m
        alertname: ComeAgainAnswersUnchecked
        exp_alerts:
          - exp_labels: {model: blind, severity: warning}
            exp_annotations:
              summary: 20% of the answers of blind could not be checked.
              description: Logprobs are missing or unusable, or scoring fails. Run `comeagain doctor`.

  - name: the backend and the proxy are down only when every replica says so
    interval: 1m
    input_series:
      - {series: 'comeagain_backend_up{instance="a"}', values: "0x20"}
      - {series: 'comeagain_backend_up{instance="b"}', values: "1x10 0x9"}
      - {series: 'up{job="comeagain", instance="a"}', values: "0x30"}
      - {series: 'up{job="comeagain", instance="b"}', values: "1x20 0x9"}
    alert_rule_test:
      - {eval_time: 10m, alertname: ComeAgainBackendDown}
      - eval_time: 14m
        alertname: ComeAgainBackendDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica can reach the backend.}
      - {eval_time: 20m, alertname: ComeAgainProxyDown}
      - eval_time: 24m
        alertname: ComeAgainProxyDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica of the proxy can be scraped.}

  - name: lasting failures of the backend and of the store alert, and a single one does not
    interval: 1m
    input_series:
      - {series: 'comeagain_requests_total{status="200"}', values: "0+100x41"}
      - {series: 'comeagain_backend_errors_total{kind="timeout"}', values: "0x4 1x15 26+25x20"}
      - {series: 'comeagain_store_errors_total{operation="write"}', values: "0x4 1x15 26+25x20"}
    alert_rule_test:
      - {eval_time: 16m, alertname: ComeAgainBackendFailing}
      - {eval_time: 16m, alertname: ComeAgainStoreFailing}
      - eval_time: 40m
        alertname: ComeAgainBackendFailing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: The backend fails 25% of requests.}
      - eval_time: 40m
        alertname: ComeAgainStoreFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Verdicts are not being stored. Answers still get through.}
