groups:
  - name: comeagain.records
    rules:
      - record: model_outcome:comeagain_verdicts:rate5m
        expr: sum by (model, outcome) (rate(comeagain_verdicts_total[5m]))

      - record: model:comeagain_flagged:ratio_rate5m
        expr: |
          sum by (model) (model_outcome:comeagain_verdicts:rate5m{outcome="flagged"})
          / sum by (model) (model_outcome:comeagain_verdicts:rate5m{outcome!="unscored"})

      # For a calibrated detector, the mean score estimates the share of answers that are wrong.
      - record: model:comeagain_hallucination_score:mean5m
        expr: |
          sum by (model) (rate(comeagain_hallucination_score_sum[5m]))
          / sum by (model) (rate(comeagain_hallucination_score_count[5m]))

      # Tool calls, refusals and the like hold nothing to check, and are not counted here.
      - record: model:comeagain_unchecked:ratio_rate5m
        expr: |
          (
            sum by (model) (rate(comeagain_unscored_total{reason=~"no_logprobs|bad_logprobs|error"}[5m]))
            or 0 * sum by (model) (model_outcome:comeagain_verdicts:rate5m)
          )
          / sum by (model) (model_outcome:comeagain_verdicts:rate5m)

  # The last hour, and the day before it to compare it with. Under 100 answers is too few for either.
  - name: comeagain.baselines
    interval: 1m
    rules:
      - record: model:comeagain_flagged:ratio_rate1h
        expr: |
          sum by (model) (increase(comeagain_verdicts_total{outcome="flagged"}[1h]))
          / (sum by (model) (increase(comeagain_verdicts_total{outcome!="unscored"}[1h])) >= 100)

      - record: model:comeagain_flagged:baseline1d
        expr: |
          sum by (model) (increase(comeagain_verdicts_total{outcome="flagged"}[1d] offset 1h))
          / (sum by (model) (increase(comeagain_verdicts_total{outcome!="unscored"}[1d] offset 1h)) >= 100)

      - record: model:comeagain_hallucination_score:mean1h
        expr: |
          sum by (model) (increase(comeagain_hallucination_score_sum[1h]))
          / (sum by (model) (increase(comeagain_hallucination_score_count[1h])) >= 100)

      - record: model:comeagain_hallucination_score:baseline1d
        expr: |
          sum by (model) (increase(comeagain_hallucination_score_sum[1d] offset 1h))
          / (sum by (model) (increase(comeagain_hallucination_score_count[1d] offset 1h)) >= 100)

  - name: comeagain.alerts
    rules:
      - alert: ComeAgainHallucinationRateUp
        expr: |
          model:comeagain_flagged:ratio_rate1h > model:comeagain_flagged:baseline1d + 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.model }} were flagged in the last hour."
          description: That is over 10 points more than the day before. Look for a new model, prompt or kind of question.

      - alert: ComeAgainScoreDrift
        expr: |
          abs(model:comeagain_hallucination_score:mean1h - model:comeagain_hallucination_score:baseline1d) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The mean score of {{ $labels.model }} has moved by {{ $value | printf "%.2f" }} since the day before.
          description: The detector may no longer fit. Run `comeagain doctor`, then `comeagain calibrate`.

      - alert: ComeAgainAnswersUnchecked
        expr: model:comeagain_unchecked:ratio_rate5m > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.model }} could not be checked."
          description: Logprobs are missing or unusable, or scoring fails. Run `comeagain doctor`.

      - alert: ComeAgainBackendDown
        expr: max(comeagain_backend_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica can reach the backend.

      - alert: ComeAgainBackendFailing
        expr: sum(rate(comeagain_backend_errors_total[5m])) / sum(rate(comeagain_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The backend fails {{ $value | humanizePercentage }} of requests.

      - alert: ComeAgainProxyDown
        expr: absent(up{job="comeagain"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the proxy can be scraped.

      - alert: ComeAgainStoreFailing
        expr: sum(rate(comeagain_store_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Verdicts are not being stored. Answers still get through.
