"""The built-in list hides the usual names of secrets and their backups, and no ordinary file."""

from fumehood.policy import builtin
from fumehood.policy.patterns.paths import PathTarget

HIDDEN = """
env.local, gcp-key.json, deploy/sa_key.json,
prod.env, config/Prod.ENV, .env~, .env-local, .env_prod, .env.local.php, app.env.local, .dev.vars,
.dev.vars.staging, .envrc.local, ..env.swp, .env.swp, .env.local.swo, .prod.env.swp, #.env#,
.env.~1~, .env copy, .env copy 2, .env (1), prod copy.env, prod.env.bak, prod.env.save.1,
id_rsa.bak, id_rsa2, id_rsa_old, id_ed25519_github, id_rsa-work, id_rsa_github.com, github_id_rsa,
id_ed25519_sk, id_rsa copy, Copy of id_rsa, .id_rsa.swp, .id_rsa.un~, #id_rsa#, ssh_host_rsa_key,
x.pem.bak, x.pem.orig, x.key.old, x.key~, .x.pem.swp, x.pem.2024-01-31, x.pem.bak.20240131,
x.p12___jb_old___, config/master.key, AuthKey_AB12.p8, .npmrc.bak, .npmrc.swp, .netrc_backup,
.aws.bak/credentials, .ssh-old/config, .ssh copy/config, .kube/config.bak, .kube/.config.swp,
service-account.json, service_account_key.json, gcp-service-account.json, serviceAccountKey.json,
app-firebase-adminsdk-x1-0a.json, client_secret_1.apps.googleusercontent.com.json, credentials.json,
credentials (1).json, credentials - Copy.json, kubeconfig, prod.kubeconfig, kubeconfig.yaml,
terraform.tfstate, terraform.tfstate.backup, terraform.tfstate.1700000000.backup, terraform.tfvars,
secrets.auto.tfvars, .streamlit/secrets.toml, .streamlit/secrets copy.toml, examples/.env,
vendor/stripe.env, example.key
"""
ORDINARY = """
example.env, .example.env, prod.sample.env, .env.dist, .env-example, .env_sample, .env.example,
.env.local.example, .env.example.bak, .env.example.swp, .env.j2, prod.env.example, .env.d.ts,
.dev.vars.example, env.py, env, .env.md, next-env.d.ts, app.env.ts, .envrc, .environment, go.env,
ios/.xcode.env, id_rsa.py, id_rsa_test.go, test_id_rsa.py, valid_rsa, id_rsa.pub, id_rsa.pub.bak,
id_ed25519_github.pub, id_rsa-cert.pub, cert.pem.bak, cert copy.pem, public_key.pem, main.py.bak,
.main.py.swp, libz.so.1, service-account.yaml, service-account.example.json, service_account.py,
client_secret.py, kubeconfig.go, kubeconfig_test.go, variables.tf, dev.tfvars, secrets.py,
terraform.tfvars.example, .terraform/terraform.tfstate, .streamlit/config.toml, .secrets.baseline,
locales/en/credentials.json, node_modules/psl/.env, node_modules/a/test/id_rsa, .env/bin/python3.11,
v/lib/python3.11/site-packages/a/service_account.json, vendor/github.com/a/b/fixtures/plain.env,
my.env/bin/python, .env-3.11/pyvenv.cfg, old/a.txt
"""


def names(text):
    return [name.strip() for name in text.split(",")]


def is_hidden(name, is_folder=False):
    return builtin.unreadable(PathTarget(f"/w/{name}", name, is_folder)) is not None


def test_secrets_and_their_backups_are_listed():
    assert [name for name in names(HIDDEN) if not is_hidden(name)] == []
    assert [name for name in names(HIDDEN) if not builtin.may_be_unreadable(f"/w/{name}")] == []


def test_ordinary_files_are_not():
    assert [name for name in names(ORDINARY) if is_hidden(name)] == []
    assert [n for n in ("my.env", ".env-3.11", "kubeconfig") if is_hidden(n, is_folder=True)] == []


def test_a_call_reads_and_writes_only_the_ordinary_ones(backend):
    hood = backend
    hood.write(dict.fromkeys(names(HIDDEN), "canary\n"))
    assert hood.call("grep -rsl canary .").stdout == b""
    plain = [name for name in names(ORDINARY) if name != ".envrc"]  # That one is asked about.
    script = "; ".join(f"mkdir -p \"$(dirname '{n}')\"; echo canary > '{n}'" for n in plain)
    assert hood.call(script).outcome == "applied"
    found = hood.call("grep -rsl canary .").stdout.decode().splitlines()
    assert sorted(found) == sorted(f"./{name}" for name in plain)
    for name in ("new.pem.bak", "#new.env#", "a-firebase-adminsdk-b.json"):
        assert hood.call(f"touch a.txt b.json c.bak '{name}'").outcome == "refused"
