"""The built-in lists and the defaults: tables, each row with its reason.

Globs here match at any depth, and in any letter case because some file systems ignore it.
"""

import re

from .patterns.destinations import SecretTarget
from .patterns.hosts import HostTarget
from .patterns.paths import PathTarget
from .patterns.tables import Row, Table, originals
from .subject import Subject
from .verdict import Action, Verdict

BULK_DELETE = 100
HARMLESS = "The host obeys this path, but this very content is known to be harmless."
"""Passed as a change's `guard`, it exempts that change from `ALWAYS_ASKED`."""
COMMITTED = "The path is hidden, but git holds both this content and what it replaces."
"""As `HARMLESS`, and for `UNREADABLE` too."""
SPAWN_DEPTH = 2
LOGIN_PREFIX = "FUMEHOOD_LOGIN_"
"""Of a package registry's login, which serves only downloads. No stored secret has such a name."""
TOOLS = frozenset(
    {"shell", "read", "write", "edit", "search", "fetch", "todo", "use_skill"}
    | {"spawn_agent", "wait_agent", "steer_agent"}
    | {"service"}
    | {"remember", "recall"}
    | {"propose_schedule"}
)


# Inside a package that an installer or CMake has fetched.
_PACKAGED = "site-packages/** dist-packages/** node_modules/*/*/** _deps/*-src/*/**"
_DEPENDENCIES = r"(?i)/(?:(?:site|dist)-packages|node_modules|_deps|vendor|pkg|\.cargo|\.yarn)(?=/)"
_SHIPPED = f"{_PACKAGED} vendor/*/*/*/** pkg/mod/?*.*/*/** .cargo/registry/** .yarn/unplugged/**"
_TEMPLATES = " ".join(
    f"{word}.env *[._-]{word} *[._-]{word}.env *[._-]{word}.json *[._-]{word}.tfvars "
    f"*[._-]{word}.y*ml .env.{word}.local"
    for word in ("example", "sample", "template", "dist", "tmpl", "tpl", "j2", "schema")
)
_SOURCE = " ".join(
    f"*.{extension}"
    for extension in re.findall(
        r"\w+",
        "py pyi pyc go rs c h cc cpp hpp o d js mjs cjs jsx ts tsx map java class kt scala cs rb "
        "php pl pm lua swift dart ex exs sh bash ps1 bat tf nix md rst html",
    )
)
_SSH_KEYS = " ".join(
    f"id_{kind} id_{kind}[0-9._-]* *[._-]id_{kind}" for kind in ("rsa", "dsa", "ecdsa", "ed25519")
)

# A backup or swap file counts as its original: see `originals`.
UNREADABLE = (
    Row(
        "Environment files hold secrets.",
        ".env .env[._-]* *.env *.env.local .envrc.local .envrc.private .dev.vars .dev.vars.* "
        ".envs/.production/** .Renviron cypress.env.json *.private.env.json local.settings.json "
        "env.local",
        # Go's toolchain and React Native's template each have one, with no secret in it.
        unless=f"{_TEMPLATES} *.d.ts *.md go.env .xcode.env .xcode.env.local {_SHIPPED}",
    ),
    Row(
        "Environment files hold secrets.",
        ".env/*/**",
        # A virtual environment is often called .env.
        unless=".env/bin/** .env/etc/** .env/include/** .env/lib/** .env/lib64/** .env/share/** "
        ".env/pyvenv.cfg .env/.gitignore .env/.lock .env/CACHEDIR.TAG",
    ),
    Row(
        "Private keys stay outside.",
        ".ssh/** .gnupg/** *.ppk .password-store/** .local/share/keyrings/** .config/sops/age/**",
    ),
    Row(
        "Private keys stay outside.",
        f"{_SSH_KEYS} ssh_host_*_key AuthKey_*.p8 *.kdbx *.keytab *.ovpn",
        unless=f"*.pub {_SOURCE} {_TEMPLATES} {_SHIPPED}",
    ),
    Row(
        "Private keys stay outside.",
        "*.pem *.key *.p12 *.pfx *.jks *.keystore",
        # Certificates are public, and so is whatever a published package ships.
        unless="cacert.pem ca.pem cert.pem chain.pem fullchain.pem public.pem *.pub.pem "
        f"public[_-]key.pem publickey.pem pubkey.pem public.key ca-bundle.pem {_PACKAGED}",
    ),
    Row(
        "Cloud credentials stay outside.",
        ".aws/** .azure/** .config/gcloud/** .kube/config .docker/config.json .config/gh/hosts.yml "
        ".oci/** .s3cfg .boto .vault-token .terraformrc credentials.tfrc.json .pgpass "
        "application_default_credentials.json .claude/.credentials.json .codex/auth.json",
    ),
    Row(
        "Cloud credentials stay outside.",
        "service[_-]account*.json *[._-]service[_-]account.json serviceaccount.json "
        "serviceaccountkey*.json *firebase-adminsdk*.json client_secret*.json credentials.json "
        "gha-creds-*.json *accessKeys.csv *.publishsettings kaggle.json rclone.conf .dockercfg "
        ".databrickscfg .cache/huggingface/token kubeconfig kubeconfig.y*ml *.kubeconfig "
        "*.tfstate terraform.tfvars terraform.tfvars.json *secret*.tfvars "
        "gcp[_-]key.json gcloud[_-]key.json sa[_-]key.json",
        # `terraform init` writes a .tfstate of its own, which describes no resource.
        unless=f"{_TEMPLATES} .terraform/** locales/** i18n/** {_SHIPPED}",
    ),
    Row(
        "An application's passwords stay outside.",
        ".streamlit/secrets.toml .secrets .secrets.toml secrets.json .htpasswd .my.cnf "
        ".vault[_-]pass .vault[_-]pass.txt .vault[_-]password key.properties keystore.properties "
        ".sentryclirc",
        unless=f"locales/** i18n/** {_SHIPPED}",
    ),
    Row(
        "Package-manager and git credentials stay outside.",
        ".npmrc .pypirc .netrc _netrc .git-credentials .config/git/credentials .cargo/credentials "
        ".cargo/credentials.toml .gem/credentials .m2/settings.xml .config/pypoetry/auth.toml "
        ".composer/auth.json",
        unless=_PACKAGED,
    ),
    Row(
        "fumehood's own state stays outside.",
        ".config/fumehood/** .local/share/fumehood/**",
        # A skill is shown its own folders there, and nothing else of the state is ever mounted.
        unless=".local/share/fumehood/skills/** .local/share/fumehood/store/** "
        ".local/share/fumehood/environments/**",
    ),
)

# In a new clone, nothing reads these.
_PROJECT_SERVICES = (
    Row(
        "Git runs or obeys this.",
        ".githooks/** .git-hooks/** .husky/** .huskyrc* husky.config.*js .config/husky/** "
        ".pre-commit-config.y*ml hk.pkl .overcommit.yml .simple-git-hooks.* "
        "lefthook*.y*ml lefthook*.toml lefthook*.json* "
        ".lefthook* .lefthook*/** .gitconfig .config/git/**",
        unless=_SHIPPED,
    ),
    Row(
        "Your CI runs this.",
        ".github/workflows/** .github/actions/** .gitlab-ci.yml .gitlab/ci/** .circleci/** .ci/** "
        ".buildkite/** .forgejo/workflows/** .gitea/workflows/** .woodpecker/** .woodpecker.y*ml "
        ".travis.yml .drone.yml Jenkinsfile azure-pipelines.y*ml .azure-pipelines/** "
        "bitbucket-pipelines.yml .cirrus.yml .cirrus.star appveyor.yml .appveyor.yml .builds/** "
        ".semaphore/** .tekton/** .teamcity/** cloudbuild.y*ml buildspec.y*ml",
        unless=_SHIPPED,
    ),
    Row(
        "Your editor runs or obeys this.",
        ".devcontainer/** .devcontainer.json .gitpod.yml",
        unless=_SHIPPED,
    ),
)

# What runs when you enter a folder, open it, commit, push or start a tool. What runs only when you
# build, test or install the project, as a Makefile does, is an ordinary file.
ALWAYS_ASKED = (
    Row("Git would take this folder for a repository, and obey its settings.", "HEAD", ".git/**"),
    *_PROJECT_SERVICES,
    # The hooks of a repository read these in its subfolders too.
    Row("Git runs or obeys this.", ".lintstagedrc* lint-staged.config.* prek.toml", _SHIPPED),
    Row(
        "Your version control runs or obeys this.",
        ".hg/hgrc .hgrc .sl/config .jj/repo/config.toml .jjconfig.toml .config/jj/**",
        unless=_SHIPPED,
    ),
    Row(
        "Python runs this when it starts.",
        "*.pth *._pth *.start sitecustomize.py sitecustomize*.so sitecustomize/** "
        "usercustomize.py usercustomize*.so usercustomize/** "
        # What the `.pth` files of installers, and Debian's `sitecustomize`, import.
        "_distutils_hack.py _distutils_hack.*so _distutils_hack/__init__.* _virtualenv.py "
        "_virtualenv.*so _virtualenv/__init__.* __editable___*.py __editable___*so "
        "__editable___*/__init__.* apport_python_hook.py apport_python_hook.*so "
        "apport_python_hook/**",
    ),
    Row(
        "A debugger or an interpreter runs this when it starts.",
        ".gdbinit .lldbinit .pdbrc .pythonrc .pythonrc.py .ipython/*/startup/** .Rprofile .irbrc "
        ".pryrc .ghci .iex.exs .ocamlinit .psqlrc .sqliterc",
        unless=_SHIPPED,
    ),
    Row("fumehood obeys this.", ".fumehood/**"),
    Row(
        "Your shell or desktop runs this.",
        ".envrc .envrc.* .direnv/*.rc .direnv/bin/** .direnvrc .config/direnv/** .autoenv* "
        ".profile .bashrc .bashrc.d/** .bash_profile .bash_login .bash_logout .bash_aliases "
        ".bash_completion .local/share/bash-completion/** .zshrc .zshenv .zprofile .zlogin "
        ".zlogout .config/zsh/** .oh-my-zsh/** .kshrc .mkshrc .cshrc .tcshrc .xonshrc "
        ".config/fish/** .config/nushell/** .config/powershell/** .config/starship.toml "
        ".tmux.conf .config/tmux/** .screenrc .xinitrc .xprofile .xsession .xsessionrc "
        ".pam_environment .config/environment.d/** .config/autostart/** .config/systemd/** "
        ".local/share/systemd/** .local/share/applications/** .local/bin/**",
        unless=".envrc.example .envrc.sample .envrc.template .envrc.dist",
    ),
    Row(
        "A version manager takes programs or hooks from this.",
        "mise.toml mise.*.toml .mise.toml .mise.*.toml mise/config*.toml mise/conf.d/** "
        ".mise/config*.toml .mise/conf.d/** .rtx.toml .tool-versions .rvmrc rust-toolchain "
        "rust-toolchain.toml",
        unless=_SHIPPED,
    ),
    Row(
        "A package manager runs what this names, whatever you ask of it.",
        ".yarnrc .yarnrc.yml .yarn/plugins/** .yarn/releases/** .pnpmfile.*js bunfig.toml "
        ".bunfig.toml .cargo/config .cargo/config.toml .mvn/jvm.config .mvn/extensions.xml "
        ".mavenrc .gradle/init.gradle* .gradle/init.d/**",
        unless=_SHIPPED,
    ),
    Row(
        "Your editor runs or obeys this.",
        ".vscode/** *.code-workspace .config/Code/User/** .idea/** .zed/** .config/zed/** "
        ".helix/** .config/helix/** *.sublime-project "
        ".vimrc .gvimrc .lvimrc .exrc .vim/** .ycm_extra_conf.py .nvimrc .nvim.lua "
        ".lazy.lua .neoconf.json .config/nvim/** .dir-locals.el .dir-locals-2.el .emacs "
        ".emacs.d/** .config/emacs/**",
        unless=_SHIPPED,
    ),
    Row(
        "Agents obey this.",
        ".agents/** .claude/** .claude.json .claude-plugin/** .codex/** .codex-plugin/** "
        ".cursor/** .cursorrules .gemini/** .hermes/** .openclaw/** .windsurf/** .mcp.json "
        "AGENTS.md AGENTS.override.md CLAUDE.md CLAUDE.local.md GEMINI.md "
        ".github/copilot-instructions.md",
        unless=f"{_PACKAGED} vendor/*.*/*/*/**",
    ),
    Row(
        "Agents obey this.",
        ".github/agents/** .github/hooks/** .github/instructions/** .github/prompts/** "
        ".github/skills/** .copilot/** .opencode/** .config/opencode/** opencode.json* "
        ".clinerules/** .cline/** .roo/** .roomodes .roorules .kilocode/** .kiro/** .continue/** "
        ".aider.conf.yml .amazonq/** .augment/** .junie/** .qwen/** .trae/** .agent/** "
        ".factory/** .goosehints .config/goose/** .crush.json .windsurfrules .rules .hermes.md",
        unless=f".kiro/specs/** {_SHIPPED}",
    ),
)

BYTECODE = (Row("Bytecode can differ from its source.", "__pycache__/** *.pyc *.pyo"),)
TOOL_CACHES = (
    Row(
        "Tools make these again.",
        ".pytest_cache/** .mypy_cache/** .ruff_cache/** .hypothesis/** .eslintcache "
        "node_modules/.cache/**",
    ),
)

# What git stores, but never runs or obeys.
_GIT_DATA = (
    r"(?:objects(?:/[0-9a-f]{2}(?:/[^/]+)?|/pack(?:/[^/]+)?|/info(?:/packs|/commit-graph.*)?)?"
    r"|(?:refs|logs|rr-cache|reftable|lfs/(?:objects|tmp|incomplete|cache|logs))(?:/.+)?|lfs"
    r"|info/refs|[\w.-]*index[\w.-]*|packed-refs|shallow|(?:[a-z_]+_)?head|auto_merge"
    r"|merge_(?:msg|mode|rr)|squash_msg|(?:commit|tag)_editmsg)"
)
# A submodule may be called `a/refs`, so below `modules` no part may have a name that git obeys.
_GIT_OBEYED = r"(?:config|config\.worktree|commondir|gitdir|hooks|info|rebase-\w+|sequencer)"
_PLAIN = (
    rf"worktrees|(?:worktrees/[^/]+/)?{_GIT_DATA}"
    rf"|modules/(?!(?:.*/)?{_GIT_OBEYED}(?:/|$)).+/{_GIT_DATA}"
)


_UNREADABLE, _ALWAYS_ASKED = Table(UNREADABLE, backups=True), Table(ALWAYS_ASKED)
_ONCE_SET_UP = Table(_PROJECT_SERVICES)
_AT_ONCE = Table(row for row in ALWAYS_ASKED if row not in _PROJECT_SERVICES)
_BYTECODE, _TOOL_CACHES = Table(BYTECODE), Table(TOOL_CACHES)


_LISTED_FOLDERS = frozenset(
    glob.partition("/")[0].lower()
    for row in (*UNREADABLE, *ALWAYS_ASKED)
    for glob in row.globs.split()
    if "/" in glob
)


def _path_forms(target: PathTarget) -> list[str]:
    """Relative and absolute, so that `gh/hosts.yml` matches in the workspace `~/.config`."""
    # Agents keep working trees below their own folders, and those are ordinary projects.
    agents = "claude|codex|cursor|cline|copilot|factory|gemini|kilocode|qwen|roo|trae|windsurf"
    whole = re.sub(rf"^.*?/\.({agents})/worktrees/", "", target.absolute)
    return [path.lstrip("/") for path in (target.relative, whole) if path]


def may_be_unreadable(absolute: str) -> bool:
    return _UNREADABLE.may_list(absolute)


def unreadable(target: PathTarget) -> str | None:
    below = "/bin/\0" if target.is_folder else ""  # Only a row for all its content hides a folder.
    return next(filter(None, (_UNREADABLE.why(path + below) for path in _path_forms(target))), None)


def why_always_asked(target: PathTarget) -> str | None:
    return next(filter(None, map(always_asked, _path_forms(target))), None)


def has_listed_paths_below(path: str) -> bool:
    """Whether a built-in list names paths below this one, as it does for `.github`."""
    parts = originals(path)[-1].lower().split("/")
    return not _LISTED_FOLDERS.isdisjoint(parts[-2:])


def always_asked(path: str) -> str | None:
    _, found, inside = f"/{path.lower()}/".partition("/.git/")
    if found and (not re.fullmatch(_PLAIN, inside[:-1], re.DOTALL) or "/.git/" in f"/{inside}"):
        return "Git runs or obeys this."
    if found:
        return None
    # A package may ship a listed file. But a listed folder stays so, whatever is named inside it.
    above = (f"{path[: match.start()]}a" for match in re.finditer(_DEPENDENCIES, f"/{path}"))
    return next(filter(None, map(_ALWAYS_ASKED.why, (path, *above))), None)


def is_for_its_project_only(path: str) -> bool:
    """Whether a listed path does nothing until its project is pushed, or is set up to use it."""
    return bool(_ONCE_SET_UP.why(path)) and not _AT_ONCE.why(path)


def is_bytecode(path: str) -> bool:
    return _BYTECODE.why(path) is not None


def is_tool_cache(path: str) -> bool:
    return _TOOL_CACHES.why(path) is not None


def _is_login(target: object) -> bool:
    return isinstance(target, SecretTarget) and target.name.startswith(LOGIN_PREFIX.lower())


def default(subject: Subject, action: Action, target: object, depth: int) -> tuple[Verdict, str]:
    """The verdict where no rule or list matches: priority 60 in `model.conf`."""
    agent = subject.is_agent
    match action:
        case Action.READ if isinstance(target, PathTarget):
            if target.relative is not None or target.toolchain:
                return Verdict.ALLOW, "The workspace and the toolchain can be read."
            return Verdict.DENY, "Only the workspace and the toolchain are visible."
        case Action.WRITE | Action.DELETE if agent:
            return Verdict.ALLOW, "The agent may change the workspace."
        case Action.WRITE | Action.DELETE:
            return Verdict.ASK, "Changes by a skill or plugin are asked about."
        case Action.RUN:
            return Verdict.ALLOW, "Any command may run inside the sandbox."
        case Action.MODEL:
            return Verdict.ALLOW, "A conversation may go to the model that you name."
        case Action.NET if isinstance(target, HostTarget) and target.private:
            return Verdict.DENY, "A private address must be named in a rule."
        case Action.SECRET if agent and _is_login(target):
            return Verdict.ALLOW, "The agent may download with your registries' logins."
        case Action.TOOL if target in TOOLS:
            return Verdict.ALLOW, "Built-in tools are allowed."
        case Action.SPAWN if agent:
            verdict = Verdict.ALLOW if depth < SPAWN_DEPTH else Verdict.DENY
            return verdict, f"Subagents go to depth {SPAWN_DEPTH}."
        case Action.MEMORY if agent:
            return Verdict.ALLOW, "The agent may use its memory."
        case Action.MEMORY:
            own = str(target).partition(":")[2] == subject.name
            return Verdict.ALLOW if own else Verdict.DENY, "A subject has its own scope alone."
    return Verdict.ASK, "No rule speaks of this."
