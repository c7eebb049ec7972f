from typing import Any

from foredraft.engine.errors import UnsupportedModelError


class NativeBackend:
    @classmethod
    def from_files(cls, config: Any, file: Any, *, threads: int | None = None, progress: bool = False) -> Any:
        raise UnsupportedModelError("the native library is not built")

    @classmethod
    def from_model(cls, model: Any, *, threads: int | None = None) -> Any:
        raise UnsupportedModelError("the native library is not built")
