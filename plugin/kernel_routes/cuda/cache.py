"""A disk cache that is only ever a speed-up: it takes no lock, and every failure is a miss."""

import contextlib
import hashlib

from kernel_routes import envs, files

_DIGEST_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    folder = envs.CACHE_DIR.get()
    if folder is None:
        return None
    try:
        entry = (folder / key).read_bytes()
    except OSError:
        return None
    digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if digest == hashlib.sha256(payload).digest() else None


def write(key: str, payload: bytes) -> None:
    folder = envs.CACHE_DIR.get()
    if folder is None:
        return
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        files.publish(folder / key, hashlib.sha256(payload).digest() + payload)
