"""How settings are written down before they are hashed into an identity."""


def spell(kind: str, /, **settings: object) -> str:
    """Services of two releases work together only if they spell their settings alike. So callers
    write each name out, whatever their field is called, and pass a setting that came in a later
    release only when it differs from what the earlier ones did."""
    return f"{kind}({', '.join(f'{name}={value}' for name, value in settings.items())})"
