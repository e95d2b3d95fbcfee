# The starting point for CI, where nobody answers questions: hosts, secrets and a skill's
# changes are either listed here, or denied at once.
version: 1

lock: [env]

# Pin each skill by digest, and allow it what `fumehood policy learn` drafts:
# skills:
#   run-tests: {digest: "sha256:..."}

rules:
  - who: agent
    only:
      net:
        - GET set:packages
        - HEAD set:packages
        - POST set:npm/-/npm/v1/security/**  # npm audit
    why: A build downloads from package registries, and reaches nothing else.

  - who: ["skill:*", "plugin:*", "mcp:*"]
    only:
      write: ["build/**", "dist/**", "reports/**"]
      delete: ["build/**", "dist/**", "reports/**"]
    deny: {net: ["*"], spawn: ["*"]}
    why: A stranger's code leaves results, and changes no source.

  - who: "*"
    deny:
      secret: ["*"]
      run: ["git push", "twine upload", "gem push", "cargo publish", "docker push", "podman push",
            "npm publish", "pnpm publish", "yarn publish", "yarn npm publish", "bun publish",
            "uv publish", "poetry publish", "pdm publish", "hatch publish", "flit publish"]
      write:
        - "**/.github/**"
        - "**/.gitlab-ci.yml"
        # Every hook, but not the inert *.sample files that `git init` makes: no hook ends in "le".
        - "**/.git/hooks/*[!e]"
        - "**/.git/hooks/*[!l]e"
    why: A build publishes nothing, and does not change the next one.

  - who: "*"
    limits: {seconds: 1800, memory: 4GiB, processes: 1024}
