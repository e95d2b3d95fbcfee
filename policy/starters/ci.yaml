# The starting point for CI, where nobody answers questions: hosts, secrets and a skill's
# changes are either listed here, or denied at once.
version: 1

lock: [env]

# Pin each skill by digest, and allow it what `fumehood policy learn` drafts:
# skills:
#   run-tests: {digest: "sha256:..."}

rules:
  - who: agent
    only: {net: ["set:pypi", "set:npm", "set:crates", "set:go", "set:rubygems"]}
    why: A build reaches package registries, and nothing else.

  - who: ["skill:*", "plugin:*", "mcp:*"]
    only:
      write: ["build/**", "dist/**", "reports/**"]
      delete: ["build/**", "dist/**", "reports/**"]
    deny: {net: ["*"], spawn: ["*"]}
    why: A stranger's code leaves results, and changes no source.

  - who: "*"
    deny:
      secret: ["*"]
      run: ["git push", "npm publish", "twine upload"]
      write: ["**/.git/hooks/**", "**/.git/config", "**/.github/**", "**/.gitlab-ci.yml"]
    why: A build publishes nothing, and does not change the next one.

  - who: "*"
    limits: {seconds: 1800, memory: 4GiB, processes: 1024}
