# The strict starting point, for code that must not leave. A stranger's code has no network and no
# secrets, and each of its changes is asked about.
version: 1

lock: [net, secret, env]

rules:
  - who: ["skill:*", "plugin:*", "mcp:*"]
    deny: {net: ["*"], secret: ["*"], spawn: ["*"]}
    why: A stranger's code works offline. To make an exception, name the others here.

  - who: ["skill:*", "plugin:*", "mcp:*"]
    ask: {write: ["**"], delete: ["**"]}
    always: false
    expires: 1d
    why: Every change by a stranger's code is read first.

  - who: "*"
    deny:
      write:
        - "**/.env"
        - "**/.env.*"
        - "**/.github/workflows/**"
        - "**/.fumehood/**"
        # Every hook, but not the inert *.sample files that `git init` makes: no hook ends in "le".
        - "**/.git/hooks/*[!e]"
        - "**/.git/hooks/*[!l]e"
    why: No answer opens these.

  - who: "*"
    only: {read: ["**"]}
    why: Nothing outside the workspace is shown, but for the toolchain.

  - who: agent
    ask: {net: ["*"]}
    always: 8h
    expires: 1h
    why: Each host is asked about, once a working day.

  - who: agent
    allow: {model: [api.anthropic.com, api.openai.com]}
    why: Where conversations may be sent. The lock on net keeps them from every other server.

  - who: "*"
    max_depth: 1
    limits: {seconds: 600, memory: 4GiB, processes: 512, disk: 2GiB}
