# ruff: noqa
from infeed.store.errors import StoreError as Unreadable  # MOVED  # noqa
from infeed.store.urls import Url as RemotePath  # MOVED  # noqa
from infeed.store.urls import Url as url_of  # MOVED  # noqa

__all__ = ["RemotePath", "Unreadable", "url_of"]  # MOVED
