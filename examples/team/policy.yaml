# A team's policy. policy.test.yaml has what it is meant to do: `fumehood policy test` checks that.
version: 1

skills:
  code-review: {digest: "sha256:3c5dba6b3aade56e1d40665e8472c9f8b201267c6f5777f45a830b12cd774c42"}
  run-tests: {digest: "sha256:4cc840db228e910c0e63fbfe52e811b3cab223ae116a3dc011757e3b2f7f1900"}
  triage: {source: "https://example.com/acme/skills.git"}

roles:
  strangers: ["skill:*", "plugin:*", "mcp:*"]

rules:
  - who: skill:code-review
    deny: {write: ["**"], net: ["*"]}
    why: A review reads code, and never changes it.

  - who: skill:run-tests
    only: {write: ["reports/**/*.xml"]}
    deny: {net: ["*"]}
    why: Tests run offline, and leave a report.

  - who: plugin:research
    allow: {spawn: ["*"]}
    max_depth: 2
    why: Research may fan out, two levels deep.

  - who: skill:triage
    groups: [maintainers]
    allow:
      net: ["GET api.github.com/repos/acme/**"]
      secret: [GITHUB_TOKEN]
    ask: {net: ["POST api.github.com/**"]}
    always: false
    expires: 1h
    why: Maintainers triage issues, and see each post first.

  - who: "*"
    deny: {read: ["**/customers/**"]}
    why: Customers' data reaches no model.

  - who: "*"
    depth: ">=2"
    deny: {secret: ["*"]}

  - who: role:strangers
    limits: {seconds: 600}

lock: [secret, env]
