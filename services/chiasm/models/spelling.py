"""How settings are written down before they are hashed into an identity."""


def spell(kind: str, /, **settings: object) -> str:
    """Writes settings as `kind(name=value, ...)`.

    Services of two releases work together only if this text is the same in both. So callers write
    each name out, whatever their field is called, and pass a setting that came in a later release
    only when it differs from the earlier behaviour.
    """
    return f"{kind}({', '.join(f'{name}={value}' for name, value in settings.items())})"
