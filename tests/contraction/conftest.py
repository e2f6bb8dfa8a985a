from api.conftest import where
from correctness.conftest import device

__all__ = ["device", "where"]
