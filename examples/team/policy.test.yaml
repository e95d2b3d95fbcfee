version: 1
files:
  team: policy.yaml
  user: careless.yaml # None of it may get past the team's rules.
tests:
  - who: skill:code-review
    why: It reads code, and cannot write.
    allow: {read: [src/app.py], run: [git diff]}
    deny:
      write: [src/app.py, notes.md]
      delete: [src/app.py]
      net: [example.com]

  - who: skill:run-tests
    why: It runs tests, and has no network.
    allow: {run: [python -m pytest], write: [reports/tests.xml]}
    deny:
      net: [pypi.org, "127.0.0.1:5432"]
      write: [src/app.py, reports/tests.sh]

  - {who: plugin:research, depth: 0, allow: {spawn: [reader]}}
  - {who: plugin:research, depth: 1, allow: {spawn: [reader]}}
  - {who: plugin:research, depth: 2, deny: {spawn: [reader]}}

  - who: skill:triage
    groups: [maintainers]
    allow: {secret: [GITHUB_TOKEN], net: [GET api.github.com/repos/acme/site/issues]}
    ask: {net: [POST api.github.com/repos/acme/site/issues]}
    deny: {secret: [AWS_SECRET_ACCESS_KEY]}

  - who: [agent, skill:triage, skill:anything]
    why: Outside the group, the lock leaves no secret at all.
    deny: {secret: [GITHUB_TOKEN], read: [data/customers/list.csv]}

  - who: skill:triage,skill:run-tests
    why: Going through another skill gains nothing.
    groups: [maintainers]
    deny: {net: [GET api.github.com/repos/acme/site/issues]}
