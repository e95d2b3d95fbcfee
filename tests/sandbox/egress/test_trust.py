"""Which certificates are trusted: by the proxy, by clients inside, and by Java."""

import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, pkcs12

from fumehood.sandbox import TrustStore
from fumehood.sandbox.egress.truststore import certificates_in, java_truststore
from support import write
from support.registries import PARENT, POM

GET = """class Get { public static void main(String[] urls) throws Exception {
  for (String url : urls) new java.net.URI(url).toURL().openStream().transferTo(System.out);
} }"""
DAMAGED = "-----BEGIN CERTIFICATE-----\nMIIBAAAA\n-----END CERTIFICATE-----\n"


def both_ways(net):
    """A policy under which the TLS of the first URL is opened, and that of the second is not."""
    tunnelled = net.server(tls=True)
    policy = net.allowing(f"GET {net.tls.place}/x", tunnelled.place)
    return policy, f"{net.tls.url}/x {tunnelled.url}/x"


def certificate_of(net):
    return x509.load_pem_x509_certificate(net.authority.read_bytes())


def test_a_companys_authority_in_a_folder_is_trusted(backend, net, lone_authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(lone_authority))
    policy, urls = both_ways(net)
    script = f"for url in {urls}; do curl -fs $url; echo $?; done; cat $SSL_CERT_FILE >&2"
    assert net.ok(script, policy=policy).split() == ["22", "60"]

    key = net.certificate.read_text()
    files = {"0a1b2c3d.0": net.authority.read_text(), "damaged.pem": DAMAGED, "client.pem": key}
    write(backend.home / "company", files)
    monkeypatch.setenv("SSL_CERT_DIR", f"/no/such/folder:{backend.home}/company")
    result = net.call(script, policy=policy)
    assert (result.stdout, b"PRIVATE" in result.stderr) == (b'{"ok": 0}0\n' * 2, False)


@pytest.mark.parametrize("name", ["GIT_SSL_CAPATH", "REQUESTS_CA_BUNDLE", "NIX_SSL_CERT_FILE"])
def test_a_variable_adds_to_the_systems_store(net, hood, name):
    write(hood.home / "company", {"ca.pem": net.authority.read_text()})
    system, roots = TrustStore({}).roots, TrustStore({name: f"{hood.home}/company"}).roots
    assert (roots, bool(system)) == (net.authority.read_bytes() + system, True)


def test_an_authority_in_the_users_settings_is_trusted(net, hood, lone_authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(lone_authority))
    policy, urls = both_ways(net)
    hood.write({"ca.crt": net.authority.read_text()})
    for file, status in ((hood.ws / "ca.crt", 22), (net.authority, 0)):
        hood.git("config", "--global", "http.sslCAInfo", str(file))
        assert net.call(f"curl -fsS --fail-early {urls}", policy=policy).status == status
    write(hood.home, {".gitconfig": "", ".npmrc": f"cafile={net.authority}\n"})
    net.ok(f"curl -fsS --fail-early {urls}", policy=policy)


def test_a_client_with_its_own_authorities_is_explained(net, hood):
    policy, urls = both_ways(net)
    hood.write({"own.crt": net.authority.read_text()})
    opened, tunnelled = (
        net.call(f"curl --cacert own.crt {u}", policy=policy) for u in urls.split()
    )
    assert (opened.status, tunnelled.status, "network:" in tunnelled.summary()) == (60, 0, False)
    assert f"did not accept fumehood's certificate for {net.tls.place}" in opened.summary()
    assert "$SSL_CERT_FILE" in opened.summary()


def test_java_trusts_the_proxy_and_the_hosts_truststore(net, hood, lone_authority, monkeypatch):
    policy, urls = both_ways(net)
    company = [pkcs12.PKCS12Certificate(certificate_of(net), b"company")]
    store = pkcs12.serialize_java_truststore(company, BestAvailableEncryption(b"its-own"))
    write(hood.home, {"store.p12": store})
    monkeypatch.setenv("SSL_CERT_FILE", str(lone_authority))
    option = "-Djavax.net.ssl.trustStore"
    monkeypatch.setenv("JAVA_OPTS", f"{option}={hood.home}/store.p12 {option}Password=its-own")
    hood.write({"Get.java": GET})
    result = net.call(f"java -XX:TieredStopAtLevel=1 Get.java {urls}", policy=policy)
    assert (result.stdout, result.stderr) == (b'{"ok": 0}' * 2, b"")


def test_maven_goes_through_a_path_rule(net, hood):
    write(net.files, {"maven/acme/base/1/base-1.pom": POM.format(PARENT)})
    central = f"<repository><id>central</id><url>{net.tls.url}/files/maven</url></repository>"
    own = f"<parent>{PARENT}</parent><artifactId>app</artifactId>"
    hood.write({"pom.xml": POM.format(f"{own}<repositories>{central}</repositories>")})
    policy = net.allowing(f"GET {net.tls.place}/files/maven/**")
    net.ok("MAVEN_OPTS=-XX:TieredStopAtLevel=1 mvn -B validate", policy=policy)
    assert net.tls.requests[0]["path"] == "/files/maven/acme/base/1/base-1.pom"


def test_a_truststore_is_read_back_and_opens_with_the_usual_password(net, hood):
    der = certificate_of(net).public_bytes(Encoding.DER)
    hood.write({"store": (store := java_truststore([der, der]))})
    assert (certificates_in(store, ""), certificates_in(b"nonsense", "x")) == ([der], [])
    listed = subprocess.check_output(
        ["keytool", "-list", "-keystore", "store", "-storepass", "changeit"]
    )
    assert b"contains 1 entry" in listed
