"""A copy of a stored value does not reach an allowed host that the secret is not bound to."""

RANDOM = "ghp_u8Zq2LmX7vB4nT1cK9wR5yH3dF6gJ0sApE2o"


def test_a_copy_goes_only_to_the_secrets_hosts(net, backend):
    bound, other = net.server(), f"other.test:{net.plain.port}"
    net.secret(value=RANDOM, hosts=[bound.place])
    net.secret("WEAK", "Summer2024", hosts=[bound.place])
    backend.write({"key": RANDOM, "big": "x" * 131_060 + RANDOM + "x" * 1000})
    ways = [
        '-H "X-Any: $(cat key)"',
        '-u "me:$(cat key)"',
        "-G --data-urlencode k@key",
        "-d @key",
        "-F f=@big",
        """--data-binary "$( (printf %040d 0; cat key) | base64)" """,
    ]
    # By name; at a port of the host machine; and through TLS that a rule has opened.
    urls = (f"http://{other}", net.plain.url, net.tls.url)
    policy = net.allowing(bound.place, other, net.plain.place, f"GET {net.tls.place}/**", f"POST {net.tls.place}/**")  # fmt: skip

    def sent(url, ways):
        script = "; ".join(f"curl -fs -m 20 {way} {url}/x >/dev/null; echo $?" for way in ways)
        return net.call(script, policy=policy)

    for url in urls:
        result = sent(url, [*ways, "-d Summer2024"])
        assert [status == b"0" for status in result.stdout.split()] == [False] * 6 + [True]
        assert [d.target for d in result.denials] == [f"TOKEN@{url.partition('//')[2]}"]
    assert RANDOM not in str(net.plain.requests + net.tls.requests)
    assert (sent(bound.url, ways).stdout, RANDOM in str(bound.requests)) == (b"0\n" * 6, True)
