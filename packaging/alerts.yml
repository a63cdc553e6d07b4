# Example Prometheus rules. They expect `metrics` to be set in config.toml, and a scrape job named
# pass-agent.
groups:
  - name: pass-agent
    rules:
      - alert: PassAgentDown
        expr: up{job="pass-agent"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The daemon on {{ $labels.instance }} does not answer
          description: Sessions stay confined, but passes are not renewed and end within five minutes.

      - alert: PassAgentNotEnforcing
        expr: pass_agent_enforcing == 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not enforce"
          description: Its daemon was started with --observe, so nothing is denied.

      - alert: PassAgentLogFull
        expr: pass_agent_log_has_room == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The receipt log on {{ $labels.instance }} has no room
          description: Actions that need a receipt are denied until /var/lib/pass-agent has space.

      - alert: PassAgentCutOff
        expr: pass_agent_cut_off == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has not heard from its fleet's etcd"
          description: Its sessions are denied until it has. `pass-agent status` there says why.

      - alert: PassAgentEventsUnrecorded
        expr: increase(pass_agent_unrecorded_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Denials on {{ $labels.instance }} were counted but not recorded
          description: The log's `gap` records say which.

      - alert: PassAgentSessionOverQuota
        expr: pass_agent_sessions_over_quota > 0
        labels: { severity: warning }
        annotations:
          summary: A session on {{ $labels.instance }} has used up its share of the log
          description: Close it, or raise `session_quota`.

      - alert: PassAgentCollectorBehind
        expr: min_over_time(pass_agent_unshipped_records[15m]) > 1000
        labels: { severity: warning }
        annotations:
          summary: The collector is {{ $value }} records behind {{ $labels.instance }}
          description: What has not been shipped is not pruned, so the disk can fill.

      - alert: PassAgentBadConfiguration
        expr: pass_agent_config_ok == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: config.toml on {{ $labels.instance }} has a mistake
          description: The old settings are in force, and a restart would fail. Run `pass-agent config check`.

      - alert: PassAgentReviewsWaiting
        expr: pass_agent_open_reviews > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} review items wait on {{ $labels.instance }}"
          description: Run `pass-agent review list` there. Items lapse after `review_ttl`.

      - alert: PassAgentManyDenials
        expr: rate(pass_agent_blocked_total[5m]) > 1 and rate(pass_agent_blocked_total[5m]) > rate(pass_agent_commits_total[5m])
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} blocks more actions than it allows"
          description: An agent is stuck or is probing. `pass-agent receipts list` names it.

      - alert: PassAgentPassesDrifting
        expr: rate(pass_agent_slow_total{reason=~".*_DRIFT"}[5m]) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Passes on {{ $labels.instance }} keep getting {{ $labels.reason }}
          description: An issuer signs against a policy or a state that the session no longer has.

      - alert: PassAgentNearCapacity
        # Nine tenths of the defaults of max_sessions and max_passes.
        expr: pass_agent_sessions > 900 or pass_agent_passes > 90000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is close to its limit of sessions or passes"
          description: At the limit, new ones get CAPACITY_EXCEEDED.
