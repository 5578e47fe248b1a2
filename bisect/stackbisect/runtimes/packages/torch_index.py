"""PyTorch's own index, which has the builds of torch that PyPI lacks, such as +cpu and +cu113.

Only torch itself is taken from it. Its copies of other packages are old, so it is given to an
installer as one page of links, and never as an index. Its nightlies are the exception, since what
they require, and what is built against them, is nowhere else.
"""

import platform
import re
from collections.abc import Iterable
from functools import cache
from urllib.parse import unquote

from stackbisect.config import versions
from stackbisect.model.errors import InfraError
from stackbisect.system import network

_PIN = re.compile(r"torch==([\d.]+\+(?:cpu|cu\d+))")


def why_no_wheel(torch: str, python: str) -> str | None:
    """Returns why the index cannot give this build for this Python and processor, or None."""
    if not (url := _page_of(torch)):
        return f"{network.TORCH_INDEX_VARIABLE} turns PyTorch's index off"
    if (page := _read(url)) is None:
        return "PyTorch's index cannot be reached"
    tag = f"cp{versions.series(python).replace('.', '')}"
    wheel = rf"torch-{re.escape(torch)}-{tag}-\w+-[\w.]*linux\w*_{platform.machine()}\.whl"
    return None if re.search(wheel, page) else f"PyTorch's index has no {torch} for Python {python}"


def pages_for(specs: Iterable[str]) -> list[str]:
    """Returns the pages that have the builds which these requirements name.

    A page that lacks its build is left out: the user's own index may have that.
    """
    builds = [found[1] for found in map(_PIN.fullmatch, specs) if found]
    pages = {build: url for build in builds if (url := _page_of(build))}
    return [url for build, url in pages.items() if f"torch-{build}-" in (_read(url) or "")]


def nightly_index(name: str, build: str) -> str | None:
    """Returns the index of that build's nightlies, if it has this package.

    It is asked only for names like torch's own, so that it learns no private ones.
    """
    if not (build and name.startswith("torch") and (index := network.torch_index())):
        return None
    url = f"{index}/nightly/{build}"
    return url if _read(f"{url}/{name}/") else None


def _page_of(torch: str) -> str | None:
    index = network.torch_index()
    return index and f"{index}/{torch.partition('+')[2]}/torch/"


@cache
def _read(url: str) -> str | None:
    from stackbisect.system.downloads import download  # It is slow to import.

    try:
        return unquote(download(url, accept="text/html").text)
    except InfraError:
        return None
