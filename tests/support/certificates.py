"""Certificates, in the files that a Kubernetes Secret has."""


def write_certificate(folder, authority, name="chiasm", trusted=()):
    """`trusted` are further authorities."""
    folder.mkdir(exist_ok=True)
    leaf = authority.issue_cert(name)
    files = {
        "tls.crt": leaf.cert_chain_pems[0].bytes(),
        "tls.key": leaf.private_key_pem.bytes(),
        "ca.crt": b"".join(one.cert_pem.bytes() for one in (authority, *trusted)),
    }
    for file, content in files.items():
        (folder / file).write_bytes(content)
    return folder
