# The standard starting point, for people at a terminal. Ordinary work needs few answers, and
# what is hard to take back needs a fresh one each time.
version: 1

lock: [env]

# A name is not an identity. Pin each skill that a rule allows something:
# skills:
#   triage: {source: "https://example.com/acme/skills.git"}

rules:
  - who: agent
    allow:
      net:
        - GET set:packages
        - HEAD set:packages
        - POST set:npm/-/npm/v1/security/**  # npm audit
    why: Installing packages is ordinary work.

  - who: "*"
    ask:
      net:
        - PUT set:packages
        - PATCH set:packages
        - DELETE set:packages
        - POST set:pypi
        - POST set:crates
        - POST set:rubygems
        - POST set:npm/-/package/**
        - POST upload.pypi.org
        - POST test.pypi.org
    always: false
    why: What is published cannot be taken back.

  - who: "*"
    ask:
      run: ["git push", "git reset --hard", "git clean", "twine upload", "gem push",
            "npm publish", "pnpm publish", "yarn publish", "yarn npm publish", "bun publish",
            "uv publish", "poetry publish", "pdm publish", "hatch publish", "flit publish",
            "cargo publish", "docker push", "podman push"]
    always: false
    why: This is hard to take back.

  - who: ["skill:*", "plugin:*", "mcp:*"]
    ask: {secret: ["*"]}
    always: 8h
    expires: 1d
    why: A stranger's code gets a key for a working day at most.

  - who: "*"
    depth: ">=2"
    deny: {secret: ["*"]}
    why: Nobody watches a subagent's subagent.

  - who: "*"
    max_depth: 2

  - who: ["skill:*", "plugin:*", "mcp:*"]
    limits: {seconds: 900}
