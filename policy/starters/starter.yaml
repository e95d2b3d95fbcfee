# Your fumehood policy. With no rules at all:
#   - a call sees the workspace and the toolchain, but no .env, keys or home folder
#   - each host and each secret is asked about
#   - the agent's changes are applied, and a skill's changes are asked about
# Check it with `fumehood policy check`; try it with `fumehood policy explain WHO ACTION TARGET`.
version: 1

# A name is not an identity: an `allow` for one skill counts once the skill is pinned here.
# `fumehood skill show PATH` prints its source and digest.
# skills:
#   tidy: {source: "~/skills/tidy"}

rules:
  - who: skill:*
    limits: {seconds: 600}

  # - who: skill:tidy
  #   only: {write: ["**/*.md"]}
  #   why: It tidies prose, and nothing else.

  # - who: agent
  #   allow:
  #     net: ["FETCH github.com/acme/**", "PUSH github.com/acme/app#refs/heads/agent/*"]
  #     secret: [ssh-key@github.com]
  #   deny: {net: ["DELETE github.com/**#*"]}

  # - who: "*"
  #   deny: {read: ["customers/**"]}
  #   ask: {run: ["git reset --hard"]}
