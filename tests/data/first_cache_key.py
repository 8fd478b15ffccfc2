"""The key that b0f8a1c gave a cache entry, in its own code. Never edit it: entries with this key are on users' disks.

The key holds paths and change times, so no entry can be kept as a file. `fingerprint` was a property of the file.
"""

import hashlib
import json


def fingerprint(self) -> list[object]:
    """Changes when the contents do. A Hub snapshot's path names its commit, and so its bytes."""
    if self._download or (self.path.is_symlink() and "snapshots" in self.path.parts):
        return [str(self.path)]
    status = self.path.stat()
    return [str(self.path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def source_key(model) -> str:
    """A Hub commit names its bytes. A local file is known by its size and the times of its last change."""
    repository = model.repository
    files = {file for tensors in model.checkpoints.values() for tensor in tensors.values() for file in tensor.files()}
    replacements = sorted(fingerprint(file) for file in files if not file.path.is_relative_to(repository.folder))
    tensors = [tensor for checkpoint in model.checkpoints.values() for tensor in checkpoint.values()]
    loras = sorted({(t.name, delta.fingerprint) for t in tensors if not t.is_quantized for delta in t.all_deltas()})
    if repository.hub:
        key = repository.hub.commit
    else:
        paths = {file.path for file in files if file.path.is_relative_to(repository.folder)}
        paths |= {path for path in repository.files() if path.suffix == ".json" and path.exists()}
        key = _digest({str(p): (p.stat().st_size, p.stat().st_mtime_ns, p.stat().st_ctime_ns) for p in paths})
    return _digest([key, replacements, loras]) if replacements or loras else key
