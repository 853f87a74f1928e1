"""Notes each file that torch.hub has finished downloading into its cache, so that memplan can keep it."""

from __future__ import annotations

import os
from typing import Any

import torch.hub

from memplan._base.folders import is_within
from memplan._base.patching import Function, wrap
from memplan._formats.views import Downloaded
from memplan._worker.sandbox.view import View


def install(view: View) -> None:
    @wrap(torch.hub, "download_url_to_file")
    def _(download: Function, url: str, dst: Any, *args: Any, **kwargs: Any) -> None:
        download(url, dst, *args, **kwargs)
        path = os.path.realpath(os.path.expanduser(dst))
        # A file: address may name something that the trace itself wrote.
        if is_within(path, os.path.realpath(torch.hub.get_dir())) and not url.startswith("file:"):
            status = os.stat(path)
            view.folder.record(Downloaded(path, status.st_size, status.st_mtime_ns))
