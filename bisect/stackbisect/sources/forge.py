"""Derives the web addresses of a repository's commits and pull requests from its remote's URL."""

import re
from dataclasses import dataclass
from enum import StrEnum
from urllib.parse import quote, urlsplit


class ForgeKind(StrEnum):
    GITHUB = "github"
    GITLAB = "gitlab"
    BITBUCKET = "bitbucket"
    GITEA = "gitea"
    UNKNOWN = "unknown"


_WORDS_IN_HOSTS = {
    "github": ForgeKind.GITHUB,
    "gitlab": ForgeKind.GITLAB,
    "bitbucket": ForgeKind.BITBUCKET,
    **dict.fromkeys(("gitea", "forgejo", "codeberg"), ForgeKind.GITEA),
}
_COMMITS = {ForgeKind.GITLAB: "-/commit", ForgeKind.BITBUCKET: "commits"}
_COMPARISONS = {
    ForgeKind.GITHUB: "compare",
    ForgeKind.GITEA: "compare",
    ForgeKind.GITLAB: "-/compare",
}
_PULL_REQUESTS = {
    ForgeKind.GITHUB: "pull",
    ForgeKind.GITLAB: "-/merge_requests",
    ForgeKind.BITBUCKET: "pull-requests",
    ForgeKind.GITEA: "pulls",
}
# What each forge writes when it merges or squashes. A bare #12 is as likely to be an issue.
_SQUASHED = r"\A.*\(#(\d+)\)$"
_MERGE_MESSAGES = {
    ForgeKind.GITHUB: rf"\AMerge pull request #(\d+)|{_SQUASHED}",
    ForgeKind.GITLAB: r"^See merge request [\w./-]*!(\d+)|\A.*\(!(\d+)\)$",
    ForgeKind.BITBUCKET: r"\A.*\(pull request #(\d+)\)|\A(?:Merge p|P)ull request #(\d+)",
    ForgeKind.GITEA: rf"\AMerge pull request .*\(#(\d+)\) from |{_SQUASHED}",
}
_SCP_STYLE = re.compile(r"((?:[^@/]+@)?[^:/]+):(?!//)(.+)")
_SSH_ONLY_HOST = re.compile(r"^(?:ssh|altssh)\.")
_BITBUCKET_SERVER_PORT = 7999


@dataclass(frozen=True)
class Forge:
    """The site that hosts a repository. `home` is the repository's page, with no credentials in
    it."""

    kind: ForgeKind
    home: str

    def commit_url(self, commit: str) -> str:
        return f"{self.home}/{_COMMITS.get(self.kind, 'commit')}/{quote(commit, safe='')}"

    def compare_url(self, old: str, new: str) -> str | None:
        """Returns the page of the commits from `old` to `new`, on a forge known to have one."""
        path = _COMPARISONS.get(self.kind)
        return path and f"{self.home}/{path}/{quote(old, safe='')}...{quote(new, safe='')}"

    def pull_request_url(self, number: int) -> str:
        return f"{self.home}/{_PULL_REQUESTS.get(self.kind, 'pull')}/{number}"

    def pull_request_name(self, number: int) -> str:
        is_gitlab = self.kind is ForgeKind.GITLAB
        return f"merge request !{number}" if is_gitlab else f"pull request #{number}"

    def pull_request_in(self, message: str) -> int | None:
        """Returns the number of the pull request that a commit message says it merges."""
        pattern = _MERGE_MESSAGES.get(self.kind)
        found = re.search(pattern, message, re.MULTILINE) if pattern else None
        number = (found[1] or found[2]) if found else ""
        return int(number) if 0 < len(number) < 10 else None


def forge_of(remote: str) -> Forge | None:
    """Returns the forge that hosts a remote. A local path and an account on a plain SSH server have
    no web pages, and give None."""
    if scp := _SCP_STYLE.fullmatch(remote):
        remote = f"ssh://{scp[1]}/{scp[2]}"
    try:
        url = urlsplit(remote)
        host, port = url.hostname or "", url.port
    except ValueError:
        return None
    is_web, path = url.scheme in ("http", "https"), url.path.strip("/").removesuffix(".git")
    if not (is_web or url.scheme in ("ssh", "git+ssh", "git")):
        return None
    # A host with no dot may be an alias in ~/.ssh/config, which no browser knows.
    if not (path and re.fullmatch(r"[a-z0-9.-]+", host) and (is_web or "." in host)):
        return None
    kind = next((it for word, it in _WORDS_IN_HOSTS.items() if word in host), ForgeKind.UNKNOWN)
    if is_web:
        site = f"{url.scheme}://{host}{f':{port}' if port else ''}"
    else:
        site = f"https://{_SSH_ONLY_HOST.sub('', host)}"
    if on_server := _on_bitbucket_server(kind, host, port, path):
        kind, path = ForgeKind.BITBUCKET, on_server
    if kind is ForgeKind.UNKNOWN and not is_web and url.username != "git":
        return None
    return Forge(kind, f"{site}/{quote(path, safe='/%~', errors='replace')}")


def _on_bitbucket_server(kind: ForgeKind, host: str, port: int | None, path: str) -> str | None:
    """Returns the path of a repository's pages on a Bitbucket Server, or None for another forge.
    Unlike on bitbucket.org, it differs from the path that is cloned."""
    is_server = port == _BITBUCKET_SERVER_PORT or (
        kind is ForgeKind.BITBUCKET and not host.endswith("bitbucket.org")
    )
    found = re.fullmatch(r"(?:(.*/)?scm/)?([^/]+)/([^/]+)", path)
    return f"{found[1] or ''}projects/{found[2]}/repos/{found[3]}" if is_server and found else None
