"""The alphabet in which byte-level BPE vocabularies spell bytes as printable characters."""

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_TO_CHARACTER = {byte: 256 + index for index, byte in enumerate(_OTHERS)}
_TO_BYTE = {character: byte for byte, character in _TO_CHARACTER.items()}


def to_byte_level(data: bytes) -> str:
    return data.decode("latin-1").translate(_TO_CHARACTER)


def from_byte_level(token: str) -> bytes:
    return token.translate(_TO_BYTE).encode("latin-1")
