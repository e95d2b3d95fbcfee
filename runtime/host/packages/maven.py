"""Maven's settings. A login there is keyed by a repository's id, which any project can redefine."""

import base64
import hashlib
import re
from xml.etree.ElementTree import Element, ParseError, fromstring, tostring

from .settings import MALFORMED, Source, is_secret_name

_CENTRAL = "https://repo.maven.apache.org/maven2"
_ENCRYPTED = r"(?s)(?<![\\$])\{([A-Za-z0-9+/]{20,}={0,2})\}"
_SECTIONS = ("mirrors", "profiles", "activeProfiles", "pluginGroups", "offline", "interactiveMode")


def add_maven(user: Source) -> None:
    words = user.environ.get("MAVEN_OPTS", "").split()
    # Memory sizes and the like. A -D property may be anything, such as a proxy's password.
    if kept := [word for word in words if re.fullmatch(r"-X[\w:+=.-]+|--add-\w+=\S+", word)]:
        user.result.variables["MAVEN_OPTS"] = " ".join(kept)
    for file in user.files("~/.m2/settings.xml"):
        try:
            user.result.files[".m2/settings.xml"] = settings_xml(file)
        except MALFORMED:
            user.result.files[".m2/settings.xml"] = file.unreadable
    for word in (word for word in words if word.startswith("-Dmaven.repo.local=")):
        user.move_cache("maven", word.partition("=")[2])


def _parsed(file: Source) -> Element:
    if "<!ENTITY" in (text := file.checked_text().lstrip()):
        raise ValueError
    try:
        root = fromstring(text)
    except ParseError:
        raise ValueError from None
    for element in root.iter():
        element.tag, element.text = element.tag.rpartition("}")[2], (element.text or "").strip()
        element.attrib.clear()
    return root


def _expanded(file: Source, text: str | None) -> str:
    known = {f"env.{name}": value for name, value in file.environ.items()}
    known = known | {"user.home": file.home} if file.is_trusted else {}
    return re.sub(r"\$\{([^}]+)\}", lambda found: known.get(found[1], found[0]), text or "")


def settings_xml(file: Source) -> str:
    """Without `<proxies>`, since the sandbox has its own."""
    root, urls = _parsed(file), dict[str, list[str]]()
    if cache := _expanded(file, root.findtext("localRepository")):
        file.move_cache("maven", cache)
    shown = Element("settings")
    shown.extend(section for section in root if section.tag in _SECTIONS)
    for parent in list(shown.iter()):
        for child in list(parent):
            text = child.text or ""
            if child.tag == "url":
                url = _expanded(file, text)
                urls.setdefault(parent.findtext("id") or "", []).append(url)
                child.text = file.registry(url)
            elif parent.tag == "properties" and not _is_harmless(file, child.tag, text):
                parent.remove(child)
            else:
                child.text = file.other(text)
    shown.append(servers := Element("servers"))
    for server in root.iterfind("servers/server"):
        name = server.findtext("id") or ""
        if name not in urls and name != "central" and file.is_trusted:
            file.hint(
                f"from/to {name} ",
                f"Maven's login for {name} was not lent, since only a project says where it goes. "
                "Add that repository to a profile in ~/.m2/settings.xml, which need not be active.",
            )
        elif (
            own := _server(file, server, urls.get(name, [_CENTRAL] if name == "central" else []))
        ) is not None:
            servers.append(own)
    return tostring(shown, encoding="unicode") + "\n"


def _is_harmless(file: Source, name: str, text: str) -> bool:
    is_plain = re.fullmatch(r"true|false|[\d.]{0,6}|https?://[^?\s]+|\$\{[^}]*\}", text)
    return bool(is_plain) or (file.for_owner and not is_secret_name(name))


def _server(file: Source, server: Element, urls: list[str]) -> Element | None:
    shown = _element("server", id=server.findtext("id") or "")
    user, password = (_expanded(file, server.findtext(tag)) for tag in ("username", "password"))
    if encrypted := re.search(_ENCRYPTED, password):
        password = _decrypted(file, encrypted[1])
    if not file.is_trusted and re.fullmatch(r"\$\{[^}]+\}", password):
        shown.extend(_element("", username=user, password=password))
    elif password and (lent := [file.lend_basic(url, user, password) for url in urls]) and lent[0]:
        shown.extend(_element("", username=lent[0][0], password=lent[0][1]))
    headers = Element("httpHeaders")
    for header in server.iterfind("configuration/httpHeaders/*"):
        name, value = header.findtext("name") or "", _expanded(file, header.findtext("value"))
        is_reference = not file.is_trusted and "${" in value
        tokens = [value if is_reference else file.lend_token(u, value, name.lower()) for u in urls]
        if tokens and tokens[0]:
            headers.append(_element("property", name=name, value=tokens[0]))
    if len(headers):
        shown.append(Element("configuration"))
        shown[-1].append(headers)
    return shown if len(shown) > 1 else None


def _element(tag: str, /, **children: str) -> Element:
    made = Element(tag)
    for name, text in children.items():
        made.append(Element(name))
        made[-1].text = text
    return made


def _decrypted(file: Source, text: str) -> str:
    """A password from `mvn --encrypt-password`. Empty if it cannot be had, as for a project."""
    for security in file.files("~/.m2/settings-security.xml") if file.is_trusted else ():
        try:
            master = re.findall(_ENCRYPTED, _parsed(security).findtext("master") or "")[0]
            return _decrypt(text, _decrypt(master, "settings.security"))
        except (ValueError, IndexError):
            break
    file.hint(
        "from/to",
        f"a password in {file.path} cannot be decrypted with ~/.m2/settings-security.xml.",
    )
    return ""


def _decrypt(text: str, password: str) -> str:
    """plexus-cipher's format: 8 bytes of salt, the length of a random tail, AES-CBC, that tail."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    data = base64.b64decode(text)
    key = hashlib.sha256(password.encode() + data[:8]).digest()
    decryptor = Cipher(algorithms.AES(key[:16]), modes.CBC(key[16:])).decryptor()
    padded = decryptor.update(data[9 : len(data) - data[8]]) + decryptor.finalize()
    return padded[: -padded[-1]].decode()


def project_xml(file: Source) -> str | None:
    """None if it has no login, and so is shown as it is."""
    root = _parsed(file)
    named = ("password", "passphrase", "httpHeaders/*/value")
    texts = [found.text for tag in named for found in root.iterfind(f"servers/server//{tag}")]
    has_login = any(text and "${" not in text for text in texts)
    return settings_xml(file) if has_login or re.search(r"://[^/\s]*@", file.text) else None
